"""One-shot federated learning with differentially private diffusion models."""
