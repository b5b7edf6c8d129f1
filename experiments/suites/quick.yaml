title: Every strategy on the demo
base: {data.source: demo}
cases:
  FedDiff: {}
  FedAvg, 1 round: {strategy: fedavg}
  FedAvg, 100 rounds: {strategy: fedavg, fedavg.rounds: 100}
  Ensemble: {strategy: ensemble}
  DENSE: {strategy: dense, classifier.kind: cnn}
  FedCVAE: {strategy: fedcvae, classifier.kind: cnn}
  Statistics: {strategy: statistics}
  Central: {strategy: central}
