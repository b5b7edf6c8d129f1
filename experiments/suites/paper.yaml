# The paper's form, cut down so that a seed's four cases take under an hour of one core: a U-Net of 0.39M
# parameters for two epochs, where the paper has about 5.8M for 200. The cases share their releases.
title: FedDiff with a pixel U-Net, on Fashion-MNIST
base:
  data.source: fashion-mnist
  codec.kind: pixels
  prior.enabled: false
  denoiser: {kind: unet, channels: [16, 32, 32], steps: 150, sample_rate: 0.0133, learning_rate: 0.005, ema: 0.9}
  sampling: {scheduler: ddpm, steps: 10, count: 4000}
  classifier: {kind: cnn, epochs: 8}
cases:
  U-Net, no filter: {fmf.drop: 0}
  U-Net, the paper's filter: {fmf.score: magnitudes}
  U-Net, fedgen's filter: {}
  U-Net, random dropping: {fmf.score: random}
seeds: [0, 1]
table: {columns: [accuracy, n, time, upload, variant]}
