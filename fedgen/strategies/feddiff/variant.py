"""FedDiff's four parts, which follow from the values of a job's settings alone."""

import math
from dataclasses import dataclass

from fedgen.codecs import codec_of
from fedgen.codecs.base import Codec, VectorCodec
from fedgen.codecs.descriptions import Descriptions
from fedgen.codecs.planes import planes_of
from fedgen.config.settings import Job
from fedgen.errors import FedgenError
from fedgen.public import store
from fedgen.strategies.feddiff.networks import Denoiser, Network, Standalone
from fedgen.strategies.feddiff.priors import Prior
from fedgen.strategies.feddiff.residual import Residual
from fedgen.strategies.feddiff.restoring import Restoring
from fedgen.strategies.feddiff.retrieval import Labelled, Steered
from fedgen.strategies.feddiff.starts import FromPrior, Start
from fedgen.strategies.feddiff.tuned import Tuned


@dataclass(frozen=True)
class Variant:
    """`codec` is that of the samples."""

    codec: Codec
    prior: Prior | None
    denoiser: Denoiser
    start: Start

    @property
    def networks(self) -> list[Network]:
        return [one for one in (self.denoiser, self.denoiser.restorer) if one and one.training]

    def workload(self) -> tuple[int, int]:
        weights = sum(math.prod(shape) for one in self.networks for shape in one.shapes().values())
        sizes = self.denoiser.sizes() + (self.prior.sizes() if self.prior else [])
        return max(weights, *sizes), sum(
            one.training.steps * one.views for one in self.networks if one.training
        )


def variant_of(job: Job) -> Variant:
    """It refuses parts that cannot work together."""
    codec = codec_of(job)
    kind = job.denoiser.kind
    prior = Prior(job, codec) if job.prior.enabled and isinstance(codec, VectorCodec) else None
    bundle = store.bundle_named(job.public.bundle) if job.public.bundle else None
    _refuse_misfits(job, codec, prior)

    denoiser: Denoiser
    if bundle and (job.public.tune != "none" or not prior):
        denoiser = Tuned(job, bundle, from_noise=not (prior or job.public.retrieval))
        # Only as pictures are the U-Net's samples and the prior's comparable.
        codec = planes_of(job) if prior else denoiser.codec
    elif prior:
        denoiser = Residual(prior, "mlp" if kind == "auto" else kind)
        if denoiser.training and isinstance(codec, Descriptions):
            denoiser.restorer = Restoring(job, codec)
    else:
        codec = codec.picture_codec
        denoiser = Standalone(job, codec, "conv" if kind == "auto" else kind)

    start = FromPrior(denoiser, codec, prior.codec) if prior else Start(denoiser, codec)
    if bundle and job.public.retrieval:
        start = (Steered if isinstance(denoiser, Tuned) else Labelled)(start, bundle)
    return Variant(codec, prior, denoiser, start)


def _refuse_misfits(job: Job, codec: Codec, prior: Prior | None) -> None:
    kind = f"denoiser.kind={job.denoiser.kind}"
    is_tuned = job.public.bundle and job.public.tune != "none"
    is_chosen = job.denoiser.kind not in ("auto", "none")
    splits = job.privacy.dropout or job.privacy.submodels > 1
    on_pixels = f"works on pixels, and so not with codec.kind={job.codec.kind}; leave one out"
    misfits = {
        f"public.bundle {on_pixels}": codec.separable and job.public.bundle,
        f"prior.enabled=false {on_pixels}": codec.separable and not prior,
        f"denoiser.augment {on_pixels}": codec.separable and job.denoiser.augment,
        f"{kind} works on pixels, which have no prior; give codec.kind=pixels": (
            prior and job.denoiser.kind in ("conv", "unet")
        ),
        "A bundle's U-Net has its own latent; leave out codec.kind=pixels": (
            job.public.bundle and job.codec.kind == "pixels"
        ),
        f"The bundle's U-Net is the denoiser of this job; leave out {kind}": (
            job.denoiser.kind != "auto" if is_tuned else job.public.bundle and not prior and is_chosen
        ),
        f"Without the prior, {kind} leaves no generator; keep one": (
            not prior and not job.public.bundle and job.denoiser.kind == "none"
        ),
        "With a tuned bundle, privacy.submodels and privacy.dropout need public.tune=all": (
            splits and is_tuned and job.public.tune != "all"
        ),
        "privacy.submodels and privacy.dropout need one of fedgen's own denoisers": splits
        and job.denoiser.is_own,
    }
    for message, applies in misfits.items():
        if applies:
            raise FedgenError(f"{message}.")
