# The reference for encoder.yaml: the same features, with all images in one place and no privacy.
title: A linear head on a pretrained encoder, without privacy
base: {codec.kind: encoder, strategy: central, privacy.epsilon: inf}
cases:
  Styled sites:
    data.sites: [runs/data/photo.npz, runs/data/edges.npz, runs/data/negative.npz, runs/data/poster.npz]
  Blood cells: {data.source: runs/data/blood-cells.zip}
  Office-Caltech:
    data.sites: [runs/data/amazon.zip, runs/data/caltech.zip, runs/data/dslr.zip, runs/data/webcam.zip]
  Brain MRI: {data.source: runs/data/brain-mri.zip}
  CIFAR-10: {data.source: runs/data/cifar10.npz}
  CIFAR-100: {data.source: runs/data/cifar100-20k.npz}
seeds: [0]
