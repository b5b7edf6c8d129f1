title: The baselines where they are known to work
base:
  data.source: fashion-mnist
  partition: {clients: 5, alpha: 0.5}
  privacy.epsilon: inf
  classifier.kind: cnn
cases:
  DENSE, α=0.5: {strategy: dense}
  Ensemble, α=0.5: {strategy: ensemble}
  FedAvg, 20 rounds, α=0.5: {strategy: fedavg, fedavg.rounds: 20}
  FedCVAE, α=0.01: {strategy: fedcvae, partition.alpha: 0.01}
  Central: {strategy: central}
