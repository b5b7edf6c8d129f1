# docs/results.md says what the data sets are.
title: FedDiff in a pretrained encoder's features
base: {codec.kind: encoder}
cases:
  Styled sites:
    data.sites: [runs/data/photo.npz, runs/data/edges.npz, runs/data/negative.npz, runs/data/poster.npz]
  Blood cells, α=0.01: {data.source: runs/data/blood-cells.zip}
  Blood cells, even: {data.source: runs/data/blood-cells.zip, partition.scheme: even}
  Office-Caltech:
    data.sites: [runs/data/amazon.zip, runs/data/caltech.zip, runs/data/dslr.zip, runs/data/webcam.zip]
  Brain MRI: {data.source: runs/data/brain-mri.zip, partition.scheme: even, partition.clients: 3}
  CIFAR-10: {data.source: runs/data/cifar10.npz}
  CIFAR-100: {data.source: runs/data/cifar100-20k.npz, partition.scheme: even}
grid: {privacy.epsilon: [10, 1]}
seeds: [0, 1, 2]
