"""Diffusion from pure noise, as in DDPM and the FedDiff paper: the network predicts the noise."""

import torch
from torch import Tensor, nn

from fedgen.config.settings import SamplingSettings
from fedgen.diffusion.networks import TIMESTEPS, in_parts
from fedgen.privacy.randomness import SecretStream

_STEPS = 50


class FromNoise:
    def __init__(self, shape: tuple[int, int, int], network: nn.Module, bound: float) -> None:
        """Latents have this `shape`, and their values lie within ± `bound`."""
        from diffusers import DDIMScheduler, DDPMScheduler  # takes seconds to import

        self.shape, self.network = shape, network
        options = {"num_train_timesteps": TIMESTEPS, "clip_sample_range": bound}
        self._training = DDPMScheduler(**options)
        self._schedulers = {
            "ddpm": DDPMScheduler(**options, timestep_spacing="trailing"),
            "ddim": DDIMScheduler(**options, timestep_spacing="trailing"),
        }

    def losses(self, latents: Tensor, labels: Tensor, stream: SecretStream) -> Tensor:
        """Each record's error (N) in predicting its noise at a random timestep."""
        timesteps = (stream.uniform(len(latents)) * TIMESTEPS).long().to(latents.device)
        noise = stream.normal(*latents.shape).to(latents)
        noisy = self._training.add_noise(latents, noise, timesteps)
        return ((self.network(noisy, timesteps / TIMESTEPS, labels) - noise) ** 2).mean((1, 2, 3))

    @torch.no_grad()
    def sample(
        self, label: int, count: int, settings: SamplingSettings, generator: torch.Generator
    ) -> Tensor:
        device = next(self.network.parameters()).device
        scheduler = self._schedulers[settings.scheduler]
        scheduler.set_timesteps(settings.steps or _STEPS)
        labels = torch.full((count,), label, device=device)
        latents = torch.randn(count, *self.shape, generator=generator).to(device)
        # Unless DDIM takes the noise from its clipped estimate, the two disagree and samples drift.
        options = {"use_clipped_model_output": True} if settings.scheduler == "ddim" else {}
        for timestep in scheduler.timesteps:
            noise = in_parts(self.network, latents, (timestep / TIMESTEPS).expand(count).to(device), labels)
            latents = scheduler.step(noise, timestep, latents, generator=generator, **options).prev_sample
        return latents
