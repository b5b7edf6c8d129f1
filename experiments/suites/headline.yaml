# The .npz files hold both splits, as the arrays train_images, train_labels, test_images and test_labels.
# `data.source=mnist` and `data.source=cifar10` will do for them.
title: FedDiff with its defaults, 10 clients, α=0.01
base: {report.picture_score: true, sampling.pictures: 10000}
cases:
  Fashion-MNIST: {data.source: fashion-mnist}
  CIFAR-10: {data.source: runs/data/cifar10.npz}
  MNIST: {data.source: runs/data/mnist.npz}
grid: {privacy.epsilon: [10, 1]}
seeds: [0, 1, 2]
