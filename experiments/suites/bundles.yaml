# public-similar.yaml and public-different.yaml say how the data and the bundles are made. The default uses only a
# bundle's images and autoencoder, so `pretrain.denoiser_steps=1 pretrain.extractor_steps=1` will do here.
title: The default with a bundle, and without
base: {sampling.pictures: 1000}
cases:
  Fashion-MNIST: &fashion {data.source: runs/data/fashion-private.npz}
  Fashion-MNIST, similar public images: {<<: *fashion, public.bundle: runs/bundles/fashion}
  # headline.yaml has CIFAR-10 without a bundle.
  CIFAR-10, different public images: {data.source: runs/data/cifar10.npz, public.bundle: runs/bundles/cifar100}
grid: {privacy.epsilon: [10, 1]}
seeds: [0, 1, 2]
