"""FedDiff's four parts, which follow from the values of a job's settings alone."""

import math
from dataclasses import dataclass

from fedgen.codecs import codec_of
from fedgen.codecs.base import Codec, VectorCodec
from fedgen.codecs.descriptions import Descriptions
from fedgen.codecs.planes import planes_of
from fedgen.config.effects import refuse_misfits
from fedgen.config.settings import Job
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
    refuse_misfits(job)
    codec = codec_of(job)
    kind = job.denoiser.kind
    prior = Prior(job, codec) if job.has_prior and isinstance(codec, VectorCodec) else None
    bundle = store.bundle_named(job.public.bundle) if job.public.bundle else None

    denoiser: Denoiser
    if bundle and job.has_public_denoiser:
        denoiser = Tuned(job, bundle, from_noise=not (prior or job.public.retrieval))
        # Only as pictures are the U-Net's samples and the prior's comparable.
        codec = planes_of(job) if prior else denoiser.codec
    elif prior:
        denoiser = Residual(prior, "mlp" if kind == "auto" else kind)
        if denoiser.training and isinstance(codec, Descriptions):
            denoiser.restorer = Restoring(job, codec)
    else:
        codec = planes_of(job) if isinstance(codec, VectorCodec) else codec
        denoiser = Standalone(job, codec, "conv" if kind == "auto" else kind)

    start = FromPrior(denoiser, codec, prior.codec) if prior else Start(denoiser, codec)
    if bundle and job.public.retrieval:
        start = (Steered if isinstance(denoiser, Tuned) else Labelled)(start, bundle)
    return Variant(codec, prior, denoiser, start)
