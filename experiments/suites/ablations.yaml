# The filter's controls share FedDiff's releases, so they too have paid its 1% of the budget.
title: Ablations of FedDiff
base: {data.source: fashion-mnist}
cases:
  FedDiff: {}
  No filter: {fmf.drop: 0}
  Random dropping: {fmf.score: random}
  Prior alone: {denoiser.kind: none}
  Network alone:
    prior.enabled: false
    denoiser: {channels: [16, 16, 16, 16], steps: 300}
    sampling: {count: 24000, steps: 20}
seeds: [0, 1, 2]
quality: {encoder: facebook/dinov2-small, size: 56}
