# Two twentieths of MNIST's training images at 14×14: the private ones, and those of the pool's generator.
#   for n in 0 1; do fedgen data mnist data.size=14 partition.scheme=even partition.clients=20 --client $n --export runs/data/mnist-$n.npz; done
#   fedgen run data.source=runs/data/mnist-1.npz partition.clients=1 privacy.epsilon=inf sampling.count=4000 --out runs/pool
# ε, the epochs and the rate were chosen on validation images, as a case in which plain multiplicity helps.
title: DP-Mix and augmentation multiplicity, for a CNN on 3,000 images at ε=50
base:
  data: {source: runs/data/mnist-0.npz, test: runs/data/mnist.npz, size: 14}
  strategy: central
  classifier.kind: cnn
  privacy.epsilon: 50
  local: {epochs: 30, sample_rate: 0.1, learning_rate: 0.012}
cases:
  No augmentation: {}
  4 views: {local: {views: 4, augment: [shift]}}
  DP-Mix Self: {local: {views: 2, mixups: 2, augment: [shift]}}
  DP-Mix Diff: {local: {views: 2, pool_mixups: 2, augment: [shift]}, public.pool: runs/pool}
  Pretrained on the pool: {local.pool_epochs: 5, public.pool: runs/pool}
seeds: [0, 1, 2]
