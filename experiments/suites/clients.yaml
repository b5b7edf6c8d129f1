title: Number of clients
base: {data.source: fashion-mnist}
cases:
  FedDiff: {}
  FedAvg, 1 round: {strategy: fedavg}
  FedAvg, 100 rounds: {strategy: fedavg, fedavg.rounds: 100}
  Ensemble: {strategy: ensemble}
  DENSE: {strategy: dense, classifier.kind: cnn}
  FedCVAE: {strategy: fedcvae, classifier.kind: cnn}
  Statistics: {strategy: statistics}
grid: {partition.clients: [5, 10, 20]}
seeds: [0, 1, 2]
