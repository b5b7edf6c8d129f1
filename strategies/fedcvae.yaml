# FedCVAE (Heinbaugh et al., ICLR 2023): a conditional VAE for each site.
strategy: fedcvae
classifier.kind: cnn
