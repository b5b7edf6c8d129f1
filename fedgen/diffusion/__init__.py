"""Class-conditioned latent diffusion: codecs, the private prior, denoising networks and samplers."""
