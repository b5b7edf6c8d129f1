# The case without the filter shares FedDiff's releases, so it too has paid the filter's 1% of the budget.
title: Ablations of FedDiff, on Fashion-MNIST
base: {data.source: fashion-mnist, sampling.pictures: 100}
cases:
  FedDiff: {}
  No filter: {fmf.drop: 0}
  Prior alone: {denoiser.kind: none}
  Even sites: {partition.scheme: even}
  100 sites: {partition.clients: 100}
  Statistics: {strategy: statistics}
  Central: {strategy: central}
seeds: [0, 1, 2]
