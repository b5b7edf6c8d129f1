# DENSE at the size of its paper: 200 rounds of 30 generator steps on 256 images.
# It needs a GPU, and has not been run to the end.
strategy: dense
classifier.kind: cnn
dense:
  rounds: 200
  steps: 30
  batch_size: 256
  width: 64
  learning_rate: 1e-3
  statistics_weight: 1
  boundary_weight: 1
  temperature: 20
  warm_start: false
