# Each baseline has its best epochs and rate of baselines-tuning.yaml. DENSE has those of its teachers, the ensemble.
title: FedAvg and DENSE on real images
base: {report.site_scores: false}
cases:
  "Blood cells, FedDiff": {<<: &blood {data.source: runs/data/blood-cells.zip}, codec.kind: encoder}
  "Blood cells, FedAvg, 1 round": {<<: [*blood, &fedavg {strategy: fedavg, codec.kind: encoder}], local: {epochs: 10, learning_rate: 1.5}}
  "Blood cells, FedAvg, 100 rounds, ε=10": {<<: [*blood, *fedavg], fedavg.rounds: 100, privacy.epsilon: 10, local: {epochs: 10, learning_rate: 6}}
  "Blood cells, FedAvg, 100 rounds, ε=1": {<<: [*blood, *fedavg], fedavg.rounds: 100, privacy.epsilon: 1, local: {epochs: 40, learning_rate: 24, sample_rate: 0.4}}
  "Blood cells, DENSE": {<<: [*blood, &dense {strategy: dense, classifier.kind: cnn}], local: {epochs: 2, learning_rate: 0.008}}
  "Styled sites, FedDiff": {<<: &styled {data.sites: [runs/data/photo.npz, runs/data/edges.npz, runs/data/negative.npz, runs/data/poster.npz]}, codec.kind: encoder}
  "Styled sites, FedAvg, 1 round, ε=10": {<<: [*styled, *fedavg], privacy.epsilon: 10, local: {epochs: 10, learning_rate: 1.5}}
  "Styled sites, FedAvg, 1 round, ε=1": {<<: [*styled, *fedavg], privacy.epsilon: 1, local: {epochs: 2, learning_rate: 1.5}}
  "Styled sites, FedAvg, 100 rounds": {<<: [*styled, *fedavg], fedavg.rounds: 100, local: {epochs: 40, learning_rate: 1.5, sample_rate: 0.4}}
  "Styled sites, DENSE, ε=10": {<<: [*styled, *dense], privacy.epsilon: 10, local: {epochs: 6, learning_rate: 0.008}}
  "Styled sites, DENSE, ε=1": {<<: [*styled, *dense], privacy.epsilon: 1, local: {epochs: 20, learning_rate: 0.008}}
grid: {privacy.epsilon: [10, 1]}
seeds: [0, 1, 2]
