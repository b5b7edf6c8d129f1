"""Class-conditioned latent diffusion: one process, its denoisers and networks, and the private prior."""
