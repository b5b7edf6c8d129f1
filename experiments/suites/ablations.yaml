# The filter's controls share FedDiff's releases, so they too have paid its 1% of the budget.
title: Ablations of FedDiff
base: {data.source: fashion-mnist}
cases:
  FedDiff: {}
  No filter: {fmf.drop: 0}
  The paper's filter: {fmf.score: magnitudes}
  Random dropping: {fmf.score: random}
  Prior alone: {denoiser.kind: none}
  FedDiff, for a CNN: {classifier.kind: cnn}
seeds: [0, 1, 2]
quality: {encoder: facebook/dinov2-small, size: 56}
