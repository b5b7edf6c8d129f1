# The reference for sharing.yaml. styled.npz has the arrays of the four styled sites, one after another.
title: One site that holds everything
base: {codec.kind: encoder, partition.clients: 1, privacy.epsilon: 1}
cases:
  Blood cells: {data.source: runs/data/blood-cells.zip}
  Brain MRI: {data.source: runs/data/brain-mri.zip}
  Styled sites: {data.source: runs/data/styled.npz}
  CIFAR-100: {data.source: runs/data/cifar100-20k.npz}
seeds: [0, 1, 2]
