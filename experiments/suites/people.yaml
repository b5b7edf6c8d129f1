#   python experiments/hospital_tasks.py runs/data
title: Fashion-MNIST in random groups of five of one class, ε=10
base: {data: {source: runs/data/fashion-groups.npz, group: person}}
grid: {privacy.unit: [record, group]}
cases:
  FedDiff: {}
  Statistics: {strategy: statistics}
  Central: {strategy: central}
  One even tenth without privacy:
    data.source: runs/data/fashion-groups-one-site.npz
    strategy: central
    privacy: {epsilon: inf, unit: record}
    local.epochs: 30
seeds: [0, 1, 2]
