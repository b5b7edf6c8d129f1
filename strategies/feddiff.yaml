# FedDiff as fedgen runs it by default: latent diffusion with a private mixture's closed form and a residual network.
strategy: feddiff
privacy:
  epsilon: 10
  delta: 1e-5
partition:
  clients: 10
  alpha: 0.01
