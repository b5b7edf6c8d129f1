title: Privacy
base: {data.source: fashion-mnist}
cases:
  FedDiff: {}
  FedAvg, 1 round: {strategy: fedavg}
  FedAvg, 100 rounds: {strategy: fedavg, fedavg.rounds: 100}
  Ensemble: {strategy: ensemble}
  DENSE: {strategy: dense, classifier.kind: cnn}
  FedCVAE: {strategy: fedcvae, classifier.kind: cnn}
  Statistics: {strategy: statistics}
grid: {privacy.epsilon: [1, 10, 25, 50, inf]}
seeds: [0, 1, 2]
