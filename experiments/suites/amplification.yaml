# mixup.yaml says how the data is made.
title: Sampling and model splitting, for a CNN on 3,000 images at ε=4
base:
  data: {source: runs/data/mnist-0.npz, test: runs/data/mnist.npz, size: 14}
  strategy: central
  classifier.kind: cnn
  privacy: {epsilon: 4, sampling: poisson}
  local: {epochs: 15, sample_rate: 0.1, learning_rate: 0.012}
cases:
  Poisson: {}
  Balanced: {privacy.sampling: balanced}
  2 submodels: {privacy.submodels: 2}
  4 submodels: {privacy.submodels: 4}
  Dropout: {privacy.dropout: true}
seeds: [0, 1, 2]
