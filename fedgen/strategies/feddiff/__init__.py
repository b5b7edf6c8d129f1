"""FedDiff (Mendieta, Sun and Chen, arXiv 2405.01494).

Each site trains a class-conditioned latent diffusion model under differential privacy and sends it once,
with its noised class counts and mean Fourier magnitudes. The server samples every model in proportion to
those counts, drops the samples whose magnitudes stray most, and trains the classifier on the rest.

The model is a `Variant`: a codec, a prior, a denoiser and a start, which `variant_of` chooses from the job.
An encoder's latents hold no picture, so a public decoder may draw those.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedgen.config.settings import Job
from fedgen.errors import ReleaseError
from fedgen.privacy.plan import Plan, make_plan
from fedgen.release import Release, Shapes
from fedgen.strategies.base import ServerWork, SiteWork, Strategy, Synthesis
from fedgen.strategies.decoding import Decoding, with_pictures
from fedgen.strategies.feddiff.priors import prior_shares
from fedgen.strategies.feddiff.starts import Model
from fedgen.strategies.feddiff.variant import variant_of
from fedgen.strategies.sampling import Sampler, sample_sites
from fedgen.strategies.weighting import class_weights

# Shares of the budget. Fewer records show a class in a separable codec, so its count must stand out sooner.
_COUNTS = 0.02
_COUNTS_IF_SEPARABLE = 0.05
_MAGNITUDES = 0.01

# For what is asked of a job once for each site. Nothing is trained on these, or moved to a device.
_outline = lru_cache(maxsize=4)(variant_of)


def plan(job: Job) -> Plan:
    """The small statistics come first. The prior and the denoiser divide what those leave."""
    variant = _outline(job)
    shares = {"counts": _COUNTS_IF_SEPARABLE if variant.codec.separable else _COUNTS}
    shares["magnitudes"] = _MAGNITUDES
    for part in variant.measuring:
        shares |= part.shares
    restorer = variant.denoiser.restorer
    further = ((restorer.training, restorer.share),) if restorer else ()
    if variant.prior:
        left = 1 - sum(shares.values()) - sum(share for _, share in further)
        shares |= prior_shares(job, left * (1 - variant.trained.share))
    return make_plan(job.privacy, shares, variant.trained.training, further=further)


def site(work: SiteWork) -> dict[str, Tensor]:
    """Every choice follows from the noised counts, so an empty site takes the same path as any other."""
    variant = variant_of(work.job)
    counts = work.counts()
    held = work.present(counts)
    is_too_small = variant.trained.needs_more_than(float(counts[held].sum()), work.budget.plan)
    if is_too_small:
        work.budget.forgo_training("prior")

    def statistics() -> dict[str, Tensor]:
        found = {"counts": counts, "modelled": torch.from_numpy(np.isin(range(len(counts)), held)).float()}
        if held:
            found["magnitudes"] = variant.spectra.measure(work, counts)
        for part in variant.measuring:
            found |= part.measure(work, counts)
        return found | variant.prior.measure(work, counts) if variant.prior else found

    released = work.checkpoint.once("statistics", statistics)
    if held and not is_too_small:
        for network in variant.networks:
            released = released | network.train(work, released)
    return released


@torch.no_grad()
def synthesise(work: ServerWork) -> Synthesis:
    """A sample begins at the start, and the denoiser of its site takes it down the reverse process."""
    variant = variant_of(work.settings.job(), work.settings.public.bundle)
    counts, mixtures = variant.prior.pooled(work) if variant.prior else (class_weights(work), None)
    reverse = variant.denoiser.reverse_processes(work)
    draw = variant.start.draws(work, counts, mixtures)
    render = variant.denoiser.renderers(work, counts)

    def load(site: int, label: int) -> Sampler:
        mixture = mixtures(site, label).to(work.device) if mixtures else None
        return Sampler(draw(Model(label, mixture, reverse(site, label, mixture))), render(site, label))

    codec = variant.codec.to(work.device)
    spectra = variant.spectra
    score = spectra.scores(work, counts) if work.settings.has_pictures else None
    if not (variant.decoder and mixtures and score):
        return sample_sites(work, codec, counts, load, score)
    decoder = variant.decoder
    renders = decoder.renders(work, counts, mixtures)
    decoding = Decoding(decoder.codec, renders, spectra.planes_of, score, decoder.bundle.base.latents)
    return with_pictures(work, sample_sites(work, codec, counts, load), decoding)


def shapes(job: Job, claimed: Shapes) -> Shapes:
    """A site chooses its classes, the size of its prior within the job's bounds, and whether it trains."""
    variant = _outline(job)
    classes = len(job.classes)
    expected: dict[str, tuple[int, ...]] = {"counts": (classes,), "modelled": (classes,)}
    for name, width in row_widths(job).items():
        if claimed.get(name):
            expected[name] = (min(claimed[name][0], classes), width)
    if variant.prior:
        expected |= variant.prior.shapes(claimed, list(range(classes)))
    for network in variant.networks:
        if network.is_in(claimed):
            expected |= network.shapes()
    return expected


def check(release: Release) -> None:
    job = release.metadata.job
    variant = _outline(job)
    for name in row_widths(job):
        may_lack = name == "magnitudes" and not variant.spectra.is_required
        if release.shapes.get(name, (0,))[0] not in (len(release.modelled), 0 if may_lack else None):
            raise ReleaseError(f"its tensor {name!r} lacks a row for each class that it models")
    denoiser = variant.trained
    if (
        release.modelled
        and denoiser.training
        and not (denoiser.least_strength or denoiser.is_in(release.shapes))
    ):
        raise ReleaseError("it lacks the denoiser's tensors")


def _names(job: Job) -> dict[str, str]:
    variant = _outline(job)
    codec = variant.denoiser.own_codec or job.codec.kind
    names = {"codec": codec, "start": variant.start.title, "denoiser": variant.denoiser.title}
    return names | ({"decoder": variant.decoder.title} if variant.decoder else {})


def row_widths(job: Job) -> dict[str, int]:
    """Of the tensors that have a row for each modelled class."""
    variant = _outline(job)
    widths = {name: width for part in variant.measuring for name, width in part.widths.items()}
    return {"magnitudes": variant.spectra.width} | widths


STRATEGY = Strategy(
    plan=plan,
    site=site,
    shapes=shapes,
    check=check,
    shared=lambda job: prior.layout if (prior := _outline(job).prior) else {},
    synthesise=synthesise,
    workload=lambda job: _outline(job).workload(),
    variant=_names,
    codec=lambda job: variant_of(job).codec,
)
