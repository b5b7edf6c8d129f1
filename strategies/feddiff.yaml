# FedDiff as fedgen runs it by default: a private prior, and a small network for the last steps.
strategy: feddiff
privacy:
  epsilon: 10
  delta: 1e-5
partition:
  clients: 10
  alpha: 0.01
