# FedAvg over many rounds, all within the one budget.
strategy: fedavg
fedavg:
  rounds: 100
