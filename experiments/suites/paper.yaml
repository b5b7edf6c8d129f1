title: FedDiff in its paper's form, on Fashion-MNIST
base: {data.source: fashion-mnist, classifier.kind: cnn, fmf.score: magnitudes}
cases:
  # The paper's form, cut down to what two cores can do: a quarter of the pixels and under one epoch.
  FedDiff, the paper's form at 14×14:
    data.size: 14
    codec.kind: pixels
    prior.enabled: false
    denoiser: {kind: unet, channels: [16, 32], steps: 100, sample_rate: 0.007, learning_rate: 0.005, ema: 0.9}
    sampling: {scheduler: ddpm, steps: 10, count: 8000}
seeds: [0, 1, 2]
