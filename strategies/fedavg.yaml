# FedAvg in one round. Set fedavg.rounds for more; all rounds share the one budget.
strategy: fedavg
