"""FedCVAE (Heinbaugh et al., ICLR 2023): each site trains a conditional VAE, and sends only its decoder."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen.codecs.planes import planes_of
from fedgen.config.settings import Job
from fedgen.devices import seeded
from fedgen.privacy.checkpoint import prefixed
from fedgen.privacy.plan import Plan, Training, make_plan
from fedgen.release import Shapes
from fedgen.strategies.base import ServerWork, SiteWork, Strategy, Synthesis
from fedgen.strategies.sampling import Sampler, sample_sites
from fedgen.strategies.weighting import class_weights

_COUNTS = 0.02
# Of a latent's values about the decoder's output.
_VARIANCE = 0.15


class Conditional(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, classes: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.label = nn.Embedding(classes, width)
        self.last = nn.Linear(width, outputs)

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.last(functional.silu(self.first(inputs) + self.label(labels)))


class Vae(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.shape = planes_of(job).shape
        self.bound = 1.1 * math.sqrt(job.channels)
        values = math.prod(self.shape)
        width = job.fedcvae.width
        latent = job.fedcvae.latent
        with seeded(job.seed):
            self.encoder = Conditional(values, width, 2 * latent, len(job.classes))
            self.decoder = Conditional(latent, width, values, len(job.classes))

    def decode(self, codes: Tensor, labels: Tensor) -> Tensor:
        return self.bound * self.decoder(codes, labels).tanh().unflatten(1, self.shape)

    def losses(self, latents: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        """Each record's negative evidence lower bound."""
        mean, log_variance = self.encoder(latents.flatten(1), labels).chunk(2, dim=1)
        log_variance = log_variance.clamp(-8, 4)
        error = self.decode(mean + noise * (log_variance / 2).exp(), labels) - latents
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return error.square().sum((1, 2, 3)) / (2 * _VARIANCE) + divergence


def _plan(job: Job) -> Plan:
    training = Training("autoencoder", job.fedcvae.sample_rate, job.fedcvae.steps)
    return make_plan(job.privacy, (("counts", _COUNTS),), training)


def _site(work: SiteWork) -> dict[str, Tensor]:
    job = work.job
    vae = Vae(work.job).to(work.device)
    counts = work.counts()
    latents = planes_of(job).encode(work.data.images).to(work.device)
    labels = torch.tensor(work.data.labels, device=work.device)

    def losses(batch: Tensor) -> Tensor:
        noise = work.budget.stream.normal(len(batch), job.fedcvae.latent).to(latents)
        return vae.losses(latents[batch], labels[batch], noise)

    if count := float(counts[work.present(counts)].sum()):
        work.train(vae, losses, count, job.fedcvae.learning_rate)
    return {"counts": counts} | prefixed("decoder.", vae.decoder.state_dict())


def _weights(job: Job) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: tuple(value.shape) for name, value in Vae(job).state_dict().items()}


def _shapes(job: Job, claimed: Shapes) -> Shapes:
    sent = {name: shape for name, shape in _weights(job).items() if name.startswith("decoder.")}
    return {"counts": (len(job.classes),)} | sent


def _synthesise(work: ServerWork) -> Synthesis:
    job = work.settings.job()
    vae = Vae(job).to(work.device).requires_grad_(False)
    codec = planes_of(job).to(work.device)

    def load(site: int, label: int) -> Sampler:
        def draw(count: int, generator: torch.Generator) -> Tensor:
            codes = torch.randn(count, job.fedcvae.latent, generator=generator).to(work.device)
            return vae.decode(codes, torch.full((count,), label, device=work.device))

        vae.decoder.load_state_dict(work.releases[site].tensors("decoder."))
        return Sampler(draw)

    return sample_sites(work, codec, class_weights(work), load)


STRATEGY = Strategy(
    plan=_plan,
    site=_site,
    shapes=_shapes,
    synthesise=_synthesise,
    codec=planes_of,
    workload=lambda job: (sum(map(math.prod, _weights(job).values())), job.fedcvae.steps),
)
