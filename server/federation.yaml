# The demo federation's settings. For your own images, state the facts that all sites share in place of
# data.source, such as `classes: [healthy, ill]`, `size: 28` and `channels: 1`.
data:
  source: demo
  test: demo # what the coordinator scores the classifier on; optional
privacy:
  epsilon: 10
  delta: 1.0e-5
