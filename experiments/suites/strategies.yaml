title: Every strategy on Fashion-MNIST, 10 clients, α=0.01, ε=10
base: {data.source: fashion-mnist}
cases:
  FedDiff: {}
  Ensemble: {strategy: ensemble}
  FedAvg, 1 round: {strategy: fedavg}
  FedAvg, 100 rounds: {strategy: fedavg, fedavg.rounds: 100}
  DENSE: {strategy: dense}
  FedCVAE: {strategy: fedcvae}
  Statistics: {strategy: statistics}
  Central: {strategy: central}
seeds: [0, 1, 2]
quoted:
  - case: FedDiff
    where: &setting {data.source: fashion-mnist, partition.clients: 10, partition.alpha: 0.01, privacy.epsilon: 10}
    accuracy: 73.4
    source: &paper Mendieta, Sun and Chen (arXiv 2405.01494), at 28×28 with their own networks; quoted second-hand
  - {case: "FedAvg, 1 round", where: *setting, accuracy: 20.4, source: *paper}
  - {case: DENSE, where: *setting, accuracy: 24.3, source: *paper}
  - {case: FedCVAE, where: *setting, accuracy: 41.7, source: *paper}
