# docs/results.md says what the data sets are.
title: Local and shared noise
base: {codec.kind: encoder, report.site_scores: false}
cases:
  Blood cells, 10 even: {data.source: runs/data/blood-cells.zip, partition.scheme: even}
  Blood cells, 100 even: {data.source: runs/data/blood-cells.zip, partition.scheme: even, partition.clients: 100}
  Brain MRI, 3 even: {data.source: runs/data/brain-mri.zip, partition.scheme: even, partition.clients: 3}
  Styled sites:
    data.sites: [runs/data/photo.npz, runs/data/edges.npz, runs/data/negative.npz, runs/data/poster.npz]
  CIFAR-100, 10 even: {data.source: runs/data/cifar100-20k.npz, partition.scheme: even}
grid: {privacy.epsilon: [1, 10], privacy.noise: [local, shared]}
seeds: [0, 1, 2]
