#   python experiments/fashion_split.py runs/data
#   fedgen pretrain runs/data/fashion-public.npz --out runs/bundles/fashion
title: Similar public data, 10,000 unlabelled Fashion-MNIST images for the other 50,000
base: {data.source: runs/data/fashion-private.npz, sampling.count: 24000}
grid: {privacy.epsilon: [1, 10]}
cases:
  No public data: {}
  # Its samples have no classes, so only the pooled Fréchet distance and the coverage mean anything.
  Public only:
    public: {bundle: &bundle runs/bundles/fashion, retrieval: false}
    prior.enabled: false
    denoiser.kind: none
    fmf.drop: 0
    sampling.count: 2000
    privacy.epsilon: 1
  Fine-tuning: {public: {bundle: *bundle, retrieval: false, tune: adapters}, prior.enabled: false}
  RAPID: {public: {bundle: *bundle, tune: adapters}, prior.enabled: false}
  RAPID and the prior: {public: {bundle: *bundle, tune: adapters}}
  RAPID, nearest entry only: {public: {bundle: *bundle, tune: adapters}, prior.enabled: false, sampling.neighbours: 1, privacy.epsilon: 1}
  RAPID, not steered: {public: {bundle: *bundle, steer: false, tune: adapters}, prior.enabled: false, privacy.epsilon: 1}
quality: {encoder: facebook/dinov2-small, size: 56}
