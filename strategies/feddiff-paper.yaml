# FedDiff in the form of its paper (Mendieta, Sun and Chen, arXiv 2405.01494): a pixel-space U-Net,
# sampled from pure noise. It needs a GPU. The widths, rates and averaging are fedgen's own choices
# at about the paper's size, and have not been run to the end.
strategy: feddiff
data:
  source: fashion-mnist
codec:
  kind: pixels
denoiser:
  kind: unet
  channels: [32, 64, 128, 128]  # 6.0M parameters
  sample_rate: 0.02
  steps: 10000                  # 200 epochs
  learning_rate: 3e-4
  ema: 0.999
sampling:
  scheduler: ddpm
  steps: 1000
  count: 60000
fmf:
  score: magnitudes
classifier:
  kind: cnn
