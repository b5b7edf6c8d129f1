# The reference for encoder.yaml: the same features, with all images in one place and no privacy.
title: A linear head on a pretrained encoder, without privacy
base: {codec.kind: encoder, strategy: central, privacy.epsilon: inf}
cases:
  Blood cells: {data.source: runs/data/blood-cells.zip}
  Office-Caltech:
    data.sites: [runs/data/amazon.zip, runs/data/caltech.zip, runs/data/dslr.zip, runs/data/webcam.zip]
  Brain MRI: {data.source: runs/data/brain-mri.zip}
  CIFAR-10: {data.source: runs/data/cifar10.npz}
seeds: [0]
