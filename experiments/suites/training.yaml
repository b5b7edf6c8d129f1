# The pool is a generator of other images than the demo's:
#   python experiments/fashion_split.py runs/data
#   fedgen run data.source=runs/data/fashion-public.npz data.size=14 partition.clients=1 \
#       privacy.epsilon=inf sampling.count=4000 --out runs/pool
title: Options of DP-SGD, for one client with the demo at 14×14, ε=2
base:
  data: {source: demo, size: 14, validation: 0.2}
  privacy: {epsilon: 2, sampling: poisson}
  strategy: central
  classifier.kind: cnn
  local.epochs: 3
cases:
  Classifier, Poisson: {}
  Classifier, Poisson by Rényi: {privacy.accountant: rdp}
  Classifier, balanced: {privacy.sampling: balanced}
  Classifier, balanced by Rényi: {privacy: {sampling: balanced, accountant: rdp}}
  Classifier, 2 submodels: {privacy.submodels: 2}
  Classifier, 4 submodels: {privacy.submodels: 4}
  Classifier, dropout: {privacy.dropout: true}
  Classifier, 4 views: {local: {views: 4, augment: [flip, shift]}}
  Classifier, DP-Mix Self: {local: {views: 2, mixups: 2, augment: [flip, shift]}}
  Classifier, DP-Mix Diff: {local: {views: 2, pool_mixups: 2}, local.augment: [flip, shift], public.pool: runs/pool}
  Classifier, pretrained on the pool: {local.pool_epochs: 5, public.pool: runs/pool}
  Classifier, DP-Mix Diff from its own pool:
    local: {views: 2, pool_mixups: 2, augment: [flip, shift], pool_share: 0.3}
  Classifier, pretrained on its own pool: {local: {pool_epochs: 5, pool_share: 0.3}}
  Denoiser, Poisson: &denoiser
    strategy: feddiff
    partition.clients: 1
    sampling.count: 12000
    classifier.kind: envelopes
  Denoiser, balanced: {<<: *denoiser, privacy.sampling: balanced}
  Denoiser, 2 submodels: {<<: *denoiser, privacy.submodels: 2}
  Denoiser, dropout: {<<: *denoiser, privacy.dropout: true}
  Denoiser, 4 noise draws: {<<: *denoiser, denoiser.views: 4}
  Denoiser, 4 flipped views: {<<: *denoiser, denoiser.views: 4, denoiser.augment: flip}
seeds: [0, 1, 2]
