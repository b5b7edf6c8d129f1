"""FedDiff's four parts, which follow from the values of a job's settings alone."""

import math
from dataclasses import dataclass

from fedgen.codecs import codec_of
from fedgen.codecs.base import Codec, VectorCodec
from fedgen.codecs.descriptions import Descriptions
from fedgen.codecs.encoder import EncoderCodec
from fedgen.codecs.planes import planes_of
from fedgen.config.effects import refuse_misfits
from fedgen.config.settings import Job
from fedgen.public import store
from fedgen.strategies.feddiff.decoder import Decoder
from fedgen.strategies.feddiff.networks import Denoiser, Network, Standalone
from fedgen.strategies.feddiff.priors import Prior
from fedgen.strategies.feddiff.residual import Residual
from fedgen.strategies.feddiff.restoring import Restoring
from fedgen.strategies.feddiff.retrieval import Labelled, Steered
from fedgen.strategies.feddiff.spectra import Bands, Spectra
from fedgen.strategies.feddiff.starts import FromPrior, Start
from fedgen.strategies.feddiff.tuned import Tuned


@dataclass(frozen=True)
class Variant:
    """`codec` is that of the samples. A `decoder` draws their pictures in its place."""

    codec: Codec
    prior: Prior | None
    denoiser: Denoiser
    start: Start
    decoder: Decoder | None = None

    @property
    def trained(self) -> Denoiser:
        """The network that the `denoiser` settings train."""
        return self.decoder if self.decoder and self.decoder.training else self.denoiser

    @property
    def networks(self) -> list[Network]:
        return [one for one in (self.trained, self.denoiser.restorer) if one and one.training]

    @property
    def measuring(self) -> list[Start | Decoder]:
        """The parts besides the prior that may have statistics of their own."""
        return [self.start, self.decoder] if self.decoder else [self.start]

    @property
    def spectra(self) -> Spectra:
        return (Bands if self.codec.separable else Spectra)(self.denoiser.job)

    def workload(self) -> tuple[int, int]:
        weights = sum(math.prod(shape) for one in self.networks for shape in one.shapes().values())
        sizes = self.denoiser.sizes() + (self.prior.sizes() if self.prior else [])
        sizes += self.decoder.sizes() if self.decoder else []
        return max(weights, *sizes), sum(
            one.training.steps * one.views for one in self.networks if one.training
        )


def variant_of(job: Job, bundle_name: str | None = None) -> Variant:
    """It refuses parts that cannot work together. Only the server names a bundle that the job does not."""
    refuse_misfits(job)
    codec = codec_of(job)
    kind = job.denoiser.kind
    prior = Prior(job, codec) if job.has_prior and isinstance(codec, VectorCodec) else None
    bundle = store.bundle_named(name) if (name := bundle_name or job.public.bundle) else None
    decoder = Decoder(job, bundle, codec) if bundle and isinstance(codec, EncoderCodec) else None
    # A residual network corrects its site's own prior, and with shared noise an encoder's has no covariance.
    if (decoder and decoder.training) or (codec.separable and job.privacy.is_shared):
        kind = "none"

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
    if bundle and job.public.retrieval and not decoder:
        start = (Steered if isinstance(denoiser, Tuned) else Labelled)(start, bundle)
    return Variant(codec, prior, denoiser, start, decoder)
