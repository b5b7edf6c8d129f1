# cifar100-20k.npz holds 20,000 training images of CIFAR-100, and cifar10.npz both splits of CIFAR-10,
# as the arrays train_images, train_labels, test_images and test_labels. `data.source=cifar10` will do for the second.
#   fedgen pretrain runs/data/cifar100-20k.npz --out runs/bundles/cifar100
title: Different public data, CIFAR-100 for CIFAR-10
base: {data.source: runs/data/cifar10.npz, sampling.count: 24000}
grid: {privacy.epsilon: [1, 10]}
cases:
  No public data: {}
  # Its samples have no classes, so only the pooled Fréchet distance and the coverage mean anything.
  Public only:
    public: {bundle: &bundle runs/bundles/cifar100, retrieval: false}
    prior.enabled: false
    denoiser.kind: none
    fmf.drop: 0
    sampling.count: 2000
    privacy.epsilon: 1
  Fine-tuning: {public: {bundle: *bundle, retrieval: false, tune: adapters}, prior.enabled: false}
  RAPID: {public: {bundle: *bundle, tune: adapters}, prior.enabled: false}
  RAPID and the prior: {public: {bundle: *bundle, tune: adapters}}
quality: {encoder: facebook/dinov2-small, size: 56}
