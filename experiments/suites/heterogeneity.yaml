title: Label skew
base: {data.source: fashion-mnist}
cases:
  FedDiff: {}
  FedAvg, 1 round: {strategy: fedavg}
  FedAvg, 100 rounds: {strategy: fedavg, fedavg.rounds: 100}
  Ensemble: {strategy: ensemble}
  DENSE: {strategy: dense, classifier.kind: cnn}
  FedCVAE: {strategy: fedcvae, classifier.kind: cnn}
  Statistics: {strategy: statistics}
grid: {partition.alpha: [0.1, 0.01, 0.001]}
seeds: [0, 1, 2]
