#   python experiments/public_split.py runs/data/blood-cells.zip runs/data/blood --without 2
#   python experiments/public_split.py runs/data/brain-mri.zip runs/data/brain
#   fedgen pretrain runs/data/blood-public.npz codec.kind=encoder --out runs/bundles/blood
# The other bundles are made likewise, of blood-lacking.npz, brain-public.npz and cifar100-20k.npz.
title: Pictures from a public decoder
base: {codec.kind: encoder}
cases:
  Blood cells: &blood {data.source: runs/data/blood-private.npz, public.bundle: runs/bundles/blood, partition.scheme: even}
  Blood cells, ε=1: {<<: *blood, privacy.epsilon: 1}
  Two classes lacking: &lacking {<<: *blood, public.bundle: runs/bundles/lacking}
  Two classes lacking, moments: {<<: *lacking, public.tune: moments}
  Two classes lacking, adapters: {<<: *lacking, public.tune: adapters}
  Brain MRI: {data.source: runs/data/brain-private.npz, public.bundle: runs/bundles/brain, partition.scheme: even, partition.clients: 3}
  CIFAR-10: {data.source: runs/data/cifar10.npz, public.bundle: runs/bundles/cifar100}
seeds: [0, 1, 2]
