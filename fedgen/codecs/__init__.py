"""Codecs: frozen, public maps between images and the latents that a diffusion runs in.

To add one, subclass `base.Codec`, or `base.VectorCodec` if the prior can model its latents, and name the
class in `config.codec.CODECS`. Jobs, releases and stored classifiers then know it as a `codec.kind`.
"""

from pkgutil import resolve_name

from fedgen.codecs.base import Codec
from fedgen.config.codec import CODECS, CodecMethod
from fedgen.config.settings import Job


def make_codec(settings: CodecMethod, size: tuple[int, int], channels: int, coefficients: int) -> Codec:
    return resolve_name(CODECS[settings.kind]).of(settings, size, channels, coefficients)


def codec_of(job: Job) -> Codec:
    return make_codec(job.codec, job.size, job.channels, job.prior.dimensions)
