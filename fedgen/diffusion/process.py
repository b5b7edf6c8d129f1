"""The one diffusion: a Gaussian forward process, x = clean + σ·noise, with its loss and its sampler."""

import torch
from torch import Tensor

from fedgen.diffusion.denoisers import Denoiser, per_row
from fedgen.privacy.randomness import SecretStream


def losses(denoiser: Denoiser, clean: Tensor, noise: Tensor, sigma: Tensor, labels: Tensor | None) -> Tensor:
    """Each latent's squared error (N) in denoising, at its own noise level `sigma` (N)."""
    error = denoiser.denoise(clean + per_row(sigma, clean) * noise, sigma, labels) - clean
    return error.square().flatten(1).mean(1) / denoiser.error_scale(sigma) ** 2


def random_sigmas(denoiser: Denoiser, count: int, stream: SecretStream, highest: float = 1.0) -> Tensor:
    """Secret noise levels, from the lowest up to the share `highest` of the schedule."""
    return denoiser.sigmas[(stream.uniform(count) * (denoiser.timestep(highest) + 1)).long()]


def private_losses(
    denoiser: Denoiser, clean: Tensor, labels: Tensor, stream: SecretStream, highest: float = 1.0
) -> Tensor:
    """`losses` for private latents, whose noise and noise levels are secret."""
    sigma = random_sigmas(denoiser, len(clean), stream, highest)
    return losses(denoiser, clean, stream.normal(*clean.shape).to(clean), sigma, labels)


def trajectory(denoiser: Denoiser, steps: int, first: float = 1.0, last: float | None = None) -> Tensor:
    """The noise levels from the share `first` of the schedule down to `last`, or to the end.

    They are as far apart as if the whole schedule took so many `steps`.
    """
    count = max(1, round(steps * (first - (last or 0))))
    shares = torch.linspace(first, last or 0, count + 1).tolist()
    return denoiser.sigmas[[denoiser.timestep(one) for one in (shares if last else shares[:-1])]].unique()


@torch.no_grad()
def sample(
    denoiser: Denoiser,
    start: Tensor,
    sigmas: Tensor,
    labels: Tensor | None,
    scheduler: str,
    generator: torch.Generator,
) -> Tensor:
    """Noise the latents `start` to the highest of the rising `sigmas`, and take the reverse process down.

    The `scheduler` is diffusers' "ddim" or "ddpm". For pure noise, `start` is zero.
    """
    from diffusers import DDIMScheduler, DDPMScheduler  # takes seconds to import

    signal = 1 / (1 + sigmas.double().cpu() ** 2)
    steps = {"ddim": DDIMScheduler, "ddpm": DDPMScheduler}[scheduler](
        num_train_timesteps=len(sigmas),
        trained_betas=(1 - signal / torch.cat([signal.new_ones(1), signal[:-1]])).tolist(),
        prediction_type="sample",
        clip_sample_range=denoiser.bound,
    )
    steps.set_timesteps(len(sigmas))
    # The schedulers hold x scaled to about unit variance.
    scales = signal.sqrt().tolist()
    scaled = scales[-1] * (start + sigmas[-1] * torch.randn(start.shape, generator=generator).to(start))
    for step in steps.timesteps:
        clean = denoiser.draw(scaled / scales[step], sigmas[step].expand(len(start)), labels, generator)
        scaled = steps.step(clean, step, scaled, generator=generator).prev_sample
    return scaled
