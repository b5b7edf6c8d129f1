title: FedDiff on Fashion-MNIST, one setting changed at a time
base: {data.source: fashion-mnist, sampling.pictures: 1000}
cases:
  α=100: {partition.alpha: 100}
  100 clients: {partition.clients: 100}
seeds: [0, 1, 2]
