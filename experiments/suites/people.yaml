#   python experiments/hospital_tasks.py runs/data
title: Fashion-MNIST in random groups of five of one class, ε=10
base: {data: {source: runs/data/fashion-groups.npz, group: person}}
grid: {privacy.unit: [record, group]}
cases:
  FedDiff: {}
  Statistics: {strategy: statistics}
  Central: {strategy: central}
seeds: [0, 1, 2]
