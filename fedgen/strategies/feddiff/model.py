"""A site's generator, and its place in a release.

A release has `counts` (one for each class) and, for each class c that the site modelled,
`magnitudes.c`, `prior.c.*` and, with a bundle, `steering.c`; then the trained weights, `denoiser.*`, unless
it modelled none.
"""

import math
from collections.abc import Container, Iterable, Mapping

import torch
from torch import Tensor, nn

from fedgen.config.settings import Job
from fedgen.devices import seeded
from fedgen.diffusion.codecs import make_codec
from fedgen.diffusion.descriptions import Descriptions, envelope_size
from fedgen.diffusion.envelopes import band_count
from fedgen.diffusion.from_noise import FromNoise
from fedgen.diffusion.from_prior import FromPrior, network_inputs
from fedgen.diffusion.mixture import Mixture, stored_shapes
from fedgen.diffusion.networks import make_network
from fedgen.errors import ReleaseError
from fedgen.privacy.checkpoint import unprefixed
from fedgen.public import store
from fedgen.public.bundle import Bundle
from fedgen.public.manifest import Networks
from fedgen.public.tuning import tunable, tuned_weights
from fedgen.release import Release, Shapes
from fedgen.strategies.base import rows_clipped_together

Diffusion = FromPrior | FromNoise


def bundle_of(job: Job) -> Bundle | None:
    return store.bundle_named(job.public.bundle) if job.public.bundle else None


def variant(job: Job) -> dict[str, str]:
    starts = ["retrieval"] * job.public.retrieves + ["prior"] * job.prior.enabled
    codec, denoiser = job.codec.kind, job.denoiser.kind
    found = {"codec": codec, "start": " and ".join(starts) or "noise", "denoiser": denoiser}
    if job.public.bundle:
        found |= {
            "codec": "public",
            "denoiser": "public" if denoiser == "none" else f"public, {job.public.tune} tuned",
        }
    return found


def new_network(job: Job) -> nn.Module | None:
    if job.denoiser.kind == "none":
        return None
    inputs = network_inputs(job.channels) if job.prior.enabled else job.channels
    with seeded(job.seed):
        return make_network(job.denoiser, inputs, job.channels, len(job.classes))


def mixtures_in(tensors: Mapping[str, Tensor], labels: Iterable[int]) -> dict[int, Mixture]:
    return {label: Mixture.from_tensors(unprefixed(f"prior.{label}.", tensors)) for label in labels}


def new_diffusion(job: Job, mixtures: Mapping[int, Mixture], device: torch.device) -> Diffusion:
    """A model with an untrained network."""
    codec, network = make_codec(job), new_network(job)
    if network is not None:
        network.to(device).eval()
        if not job.prior.enabled:
            return FromNoise(
                codec.shape, network, math.sqrt(job.channels) if job.codec.kind == "dct" else 1.0
            )
    return FromPrior(
        Descriptions(codec, device), {label: one.to(device) for label, one in mixtures.items()}, network
    )


def network_shapes(job: Job) -> dict[str, tuple[int, ...]]:
    """Of the weights that a site trains and sends."""
    bundle = bundle_of(job)
    with torch.device("meta"):
        network = new_network(job)
        if bundle and network:
            network = tunable(Networks(bundle.manifest).denoiser, job)
    weights = {} if network is None else tuned_weights(network)
    return {f"denoiser.{name}": tuple(value.shape) for name, value in weights.items()}


def prior_size(job: Job) -> int:
    """The most numbers that one class's covariances can have."""
    return job.prior.components * _most_dimensions(job) ** 2


def _most_dimensions(job: Job) -> int:
    return envelope_size(job.channels) + min(job.prior.dimensions, math.prod(make_codec(job).shape))


def workload(job: Job) -> tuple[int, int]:
    """The size is that of the networks, of one class's prior or of one record's activations: the largest."""
    (channels, *grid), bundle = make_codec(job).shape, bundle_of(job)
    weights = sum(map(math.prod, network_shapes(job).values()))
    steps = job.denoiser.steps * job.views if weights else 0
    prior = prior_size(job) if job.prior.enabled else 0
    activations = math.prod(grid) * (channels + (sum(job.denoiser.channels) if weights else 0))
    if bundle:
        weights, activations = max(weights, bundle.weights), bundle.manifest.activations()
    # The bands are taken a record at a time, in several copies.
    bands = 8 * band_count(channels) * math.prod(grid) if job.prior.enabled else 0
    return max(weights, prior, bands, activations * rows_clipped_together(job)), steps


def modelled(job: Job, names: Container[str]) -> list[int]:
    return [label for label in range(len(job.classes)) if f"magnitudes.{label}" in names]


def load_diffusion(release: Release, labels: list[int], device: torch.device) -> Diffusion:
    """The model in a checked release, ready to sample these `labels`."""
    job = release.metadata.job
    with_prior = labels if job.prior.enabled else []
    mixtures = {label: Mixture.from_tensors(release.tensors(f"prior.{label}.")) for label in with_prior}
    diffusion = new_diffusion(job, mixtures, device)
    if diffusion.network is not None:
        diffusion.network.load_state_dict(release.tensors("denoiser."))
    return diffusion


def shapes(job: Job, claimed: Shapes) -> Shapes:
    """A site chooses its classes, and each mixture's size within the job's bounds; the job fixes the rest."""
    values, bundle = math.prod(make_codec(job).shape), bundle_of(job)
    expected: dict[str, tuple[int, ...]] = {"counts": (len(job.classes),)}
    labels, envelopes = modelled(job, claimed), envelope_size(job.channels)
    for label in labels:
        expected[f"magnitudes.{label}"] = (values,)
        if bundle and job.public.steers:
            expected[f"steering.{label}"] = (bundle.manifest.descriptors,)
        if job.prior.enabled:
            size = claimed.get(f"prior.{label}.means", ())
            if not (
                len(size) == 2
                and 1 <= size[0] <= job.prior.components
                and envelopes < size[1] <= _most_dimensions(job)
            ):
                raise ReleaseError(f"its prior for class {job.classes[label]!r} does not fit the job")
            for name, shape in stored_shapes(*size).items():
                expected[f"prior.{label}.{name}"] = shape
    return expected | (network_shapes(job) if labels else {})
