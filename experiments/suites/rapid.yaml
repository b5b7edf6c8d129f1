#   python experiments/fashion_split.py runs/data
#   fedgen pretrain runs/data/fashion-public.npz --out runs/bundles/fashion
title: RAPID, with 10,000 unlabelled Fashion-MNIST images as public data for the other 50,000
base: {data.source: runs/data/fashion-private.npz, sampling.count: 10000, report.picture_score: true}
cases:
  RAPID: &rapid {public: {bundle: &bundle runs/bundles/fashion, tune: adapters}, prior.enabled: false}
  From pure noise: {<<: *rapid, public: {bundle: *bundle, tune: adapters, retrieval: false}}
  Bundle, not tuned: {public.bundle: *bundle}
  No public data: {}
seeds: [0, 1]
quality: {encoder: facebook/dinov2-small, size: 56}
