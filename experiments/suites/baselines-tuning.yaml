# Chooses the epochs and rates of baselines.yaml, on a fifth of the training images. The ensemble is DENSE's teachers.
#   fedgen data runs/data/blood-cells.zip --export runs/data/blood-cells.npz
title: The baselines' epochs and learning rates, on validation images
base: {data.validation: 0.2, report.site_scores: false}
cases:
  "Blood cells, FedAvg, 1 round, 2 epochs at 1.5": {<<: &blood {data.source: runs/data/blood-cells.npz}, strategy: fedavg, codec.kind: encoder, local: {epochs: 2, learning_rate: 1.5}}
  "Blood cells, FedAvg, 1 round, 10 epochs at 1.5": {<<: *blood, strategy: fedavg, codec.kind: encoder, local: {epochs: 10, learning_rate: 1.5}}
  "Blood cells, FedAvg, 1 round, 40 epochs at 1.5": {<<: *blood, strategy: fedavg, codec.kind: encoder, local: {epochs: 40, learning_rate: 1.5}}
  "Blood cells, FedAvg, 1 round, 10 epochs at 6": {<<: *blood, strategy: fedavg, codec.kind: encoder, local: {epochs: 10, learning_rate: 6}}
  "Blood cells, FedAvg, 1 round, 40 epochs at 6": {<<: *blood, strategy: fedavg, codec.kind: encoder, local: {epochs: 40, learning_rate: 6}}
  "Blood cells, FedAvg, 100 rounds, 10 epochs at 1.5": {<<: *blood, strategy: fedavg, codec.kind: encoder, fedavg.rounds: 100, local: {epochs: 10, learning_rate: 1.5}}
  "Blood cells, FedAvg, 100 rounds, 10 epochs at 6": {<<: *blood, strategy: fedavg, codec.kind: encoder, fedavg.rounds: 100, local: {epochs: 10, learning_rate: 6}}
  "Blood cells, FedAvg, 100 rounds, 10 epochs at 24": {<<: *blood, strategy: fedavg, codec.kind: encoder, fedavg.rounds: 100, local: {epochs: 10, learning_rate: 24}}
  "Blood cells, FedAvg, 100 rounds, 40 epochs at 1.5": {<<: *blood, strategy: fedavg, codec.kind: encoder, fedavg.rounds: 100, local: {epochs: 40, learning_rate: 1.5, sample_rate: 0.4}}
  "Blood cells, FedAvg, 100 rounds, 40 epochs at 6": {<<: *blood, strategy: fedavg, codec.kind: encoder, fedavg.rounds: 100, local: {epochs: 40, learning_rate: 6, sample_rate: 0.4}}
  "Blood cells, FedAvg, 100 rounds, 40 epochs at 24": {<<: *blood, strategy: fedavg, codec.kind: encoder, fedavg.rounds: 100, local: {epochs: 40, learning_rate: 24, sample_rate: 0.4}}
  "Blood cells, ensemble, 2 epochs at 0.003": {<<: *blood, strategy: ensemble, classifier.kind: cnn, local: {epochs: 2, learning_rate: 0.003}}
  "Blood cells, ensemble, 2 epochs at 0.008": {<<: *blood, strategy: ensemble, classifier.kind: cnn, local: {epochs: 2, learning_rate: 0.008}}
  "Blood cells, ensemble, 6 epochs at 0.008": {<<: *blood, strategy: ensemble, classifier.kind: cnn, local: {epochs: 6, learning_rate: 0.008}}
  "Styled sites, FedAvg, 1 round, 2 epochs at 1.5": {<<: &styled {data.sites: [runs/data/photo.npz, runs/data/edges.npz, runs/data/negative.npz, runs/data/poster.npz]}, strategy: fedavg, codec.kind: encoder, local: {epochs: 2, learning_rate: 1.5}}
  "Styled sites, FedAvg, 1 round, 10 epochs at 1.5": {<<: *styled, strategy: fedavg, codec.kind: encoder, local: {epochs: 10, learning_rate: 1.5}}
  "Styled sites, FedAvg, 1 round, 40 epochs at 1.5": {<<: *styled, strategy: fedavg, codec.kind: encoder, local: {epochs: 40, learning_rate: 1.5}}
  "Styled sites, FedAvg, 1 round, 10 epochs at 6": {<<: *styled, strategy: fedavg, codec.kind: encoder, local: {epochs: 10, learning_rate: 6}}
  "Styled sites, FedAvg, 1 round, 40 epochs at 6": {<<: *styled, strategy: fedavg, codec.kind: encoder, local: {epochs: 40, learning_rate: 6}}
  "Styled sites, FedAvg, 100 rounds, 10 epochs at 1.5": {<<: *styled, strategy: fedavg, codec.kind: encoder, fedavg.rounds: 100, local: {epochs: 10, learning_rate: 1.5}}
  "Styled sites, FedAvg, 100 rounds, 10 epochs at 6": {<<: *styled, strategy: fedavg, codec.kind: encoder, fedavg.rounds: 100, local: {epochs: 10, learning_rate: 6}}
  "Styled sites, FedAvg, 100 rounds, 10 epochs at 24": {<<: *styled, strategy: fedavg, codec.kind: encoder, fedavg.rounds: 100, local: {epochs: 10, learning_rate: 24}}
  "Styled sites, FedAvg, 100 rounds, 40 epochs at 1.5": {<<: *styled, strategy: fedavg, codec.kind: encoder, fedavg.rounds: 100, local: {epochs: 40, learning_rate: 1.5, sample_rate: 0.4}}
  "Styled sites, FedAvg, 100 rounds, 40 epochs at 6": {<<: *styled, strategy: fedavg, codec.kind: encoder, fedavg.rounds: 100, local: {epochs: 40, learning_rate: 6, sample_rate: 0.4}}
  "Styled sites, FedAvg, 100 rounds, 40 epochs at 24": {<<: *styled, strategy: fedavg, codec.kind: encoder, fedavg.rounds: 100, local: {epochs: 40, learning_rate: 24, sample_rate: 0.4}}
  "Styled sites, ensemble, 2 epochs at 0.003": {<<: *styled, strategy: ensemble, classifier.kind: cnn, local: {epochs: 2, learning_rate: 0.003}}
  "Styled sites, ensemble, 2 epochs at 0.008": {<<: *styled, strategy: ensemble, classifier.kind: cnn, local: {epochs: 2, learning_rate: 0.008}}
  "Styled sites, ensemble, 6 epochs at 0.008": {<<: *styled, strategy: ensemble, classifier.kind: cnn, local: {epochs: 6, learning_rate: 0.008}}
  "Styled sites, ensemble, 20 epochs at 0.008": {<<: *styled, strategy: ensemble, classifier.kind: cnn, local: {epochs: 20, learning_rate: 0.008}}
grid: {privacy.epsilon: [10, 1]}
