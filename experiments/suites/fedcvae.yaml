title: FedCVAE's classifier, on validation images of Fashion-MNIST, 10 clients, α=0.01, ε=10
base: {data: {source: fashion-mnist, validation: 0.2}, strategy: fedcvae}
cases:
  Default: {}
  CNN: {classifier.kind: cnn}
seeds: [0, 1, 2]
