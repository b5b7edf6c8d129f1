# brain-mri.zip has the class folders of Sartaj Bhuvaji's Brain Tumor Classification data set, under train/ and test/.
#   python experiments/hospital_tasks.py runs/data brain-mri.zip
title: Small and uneven data at three sites, ε=10
base: {partition: {clients: 3, scheme: even}}
cases:
  Brain MRI, FedDiff: &brain {data.source: runs/data/brain.npz}
  Brain MRI, statistics: {<<: *brain, strategy: statistics}
  Brain MRI, central: {<<: *brain, strategy: central}
  Brain MRI, one site without privacy: &alone
    data.source: runs/data/brain-one-site.npz
    strategy: central
    privacy.epsilon: inf
    local.epochs: 30
  Shirts, FedDiff: &shirts {data.source: runs/data/shirts.npz}
  Shirts, statistics: {<<: *shirts, strategy: statistics}
  Shirts, central: {<<: *shirts, strategy: central}
  Shirts, one site without privacy: {<<: *alone, data.source: runs/data/shirts-one-site.npz}
seeds: [0, 1, 2]
