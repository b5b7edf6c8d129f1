# The ensemble is DENSE's teachers. To download CIFAR-10, write cifar10 in place of its file.
title: Privacy
cases:
  "FedDiff, mixture and MLP": {}
  "FedAvg, 1 round": {strategy: fedavg}
  "FedAvg, 100 rounds": {strategy: fedavg, fedavg.rounds: 100}
  "Ensemble of CNNs": {strategy: ensemble, classifier.kind: cnn}
  "DENSE, warm start": {strategy: dense, classifier.kind: cnn}
  FedCVAE: {strategy: fedcvae, classifier.kind: cnn}
grid:
  data.source: [fashion-mnist, &cifar runs/data/cifar10.npz]
  privacy.epsilon: [1, 10, 50]
seeds: [0, 1]
quoted:
  - {case: "FedDiff, mixture and MLP", where: {<<: &split {partition.clients: 10, partition.alpha: 0.01}, data.source: fashion-mnist, privacy.epsilon: 10}, accuracy: 73.4, source: &paper "Mendieta, Sun and Chen (arXiv 2405.01494), with their own networks and a pixel U-Net for FedDiff; second-hand"}
  - {case: "FedDiff, mixture and MLP", where: {<<: *split, data.source: *cifar, privacy.epsilon: 10}, accuracy: 27.8, source: *paper}
  - {case: "FedAvg, 1 round", where: {<<: *split, data.source: fashion-mnist, privacy.epsilon: 10}, accuracy: 20.4, source: *paper}
  - {case: "FedAvg, 1 round", where: {<<: *split, data.source: *cifar, privacy.epsilon: 10}, accuracy: 15.1, source: *paper}
  - {case: "DENSE, warm start", where: {<<: *split, data.source: fashion-mnist, privacy.epsilon: 10}, accuracy: 24.3, source: *paper}
  - {case: "DENSE, warm start", where: {<<: *split, data.source: *cifar, privacy.epsilon: 10}, accuracy: 15.0, source: *paper}
  - {case: "FedCVAE", where: {<<: *split, data.source: fashion-mnist, privacy.epsilon: 10}, accuracy: 41.7, source: *paper}
  - {case: "FedCVAE", where: {<<: *split, data.source: *cifar, privacy.epsilon: 10}, accuracy: 15.9, source: *paper}
  - {case: "FedDiff, mixture and MLP", where: {<<: *split, data.source: fashion-mnist, privacy.epsilon: 1}, accuracy: 65.5, source: *paper}
  - {case: "FedDiff, mixture and MLP", where: {<<: *split, data.source: *cifar, privacy.epsilon: 1}, accuracy: 21.5, source: *paper}
  - {case: "FedDiff, mixture and MLP", where: {<<: *split, data.source: fashion-mnist, privacy.epsilon: 50}, accuracy: 75.9, source: *paper}
  - {case: "FedDiff, mixture and MLP", where: {<<: *split, data.source: *cifar, privacy.epsilon: 50}, accuracy: 32.9, source: *paper}
