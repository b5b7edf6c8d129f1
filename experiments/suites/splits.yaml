title: FedDiff on Fashion-MNIST, one setting changed at a time
base: {data.source: fashion-mnist, sampling.pictures: 1000}
cases:
  α=0.001: {partition.alpha: 0.001}
  α=0.1: {partition.alpha: 0.1}
  α=1: {partition.alpha: 1}
  α=100: {partition.alpha: 100}
  100 clients: {partition.clients: 100}
seeds: [0, 1, 2]
