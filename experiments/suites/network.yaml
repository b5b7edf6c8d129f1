title: What the residual network adds to the prior, on Fashion-MNIST
base: {data.source: fashion-mnist, sampling.pictures: 1000}
cases:
  FedDiff: {}
  Prior alone: {denoiser.kind: none}
grid: {privacy.epsilon: [10, 1, inf]}
seeds: [0, 1, 2]
