"""FedDiff at the server: sample each generator in proportion to its noised counts, then filter."""

from fedgen.diffusion.codecs import make_codec
from fedgen.release import Release
from fedgen.strategies.base import ServerWork, Synthesis
from fedgen.strategies.claims import class_weights
from fedgen.strategies.feddiff import model
from fedgen.strategies.feddiff.from_public import FromPublic
from fedgen.strategies.sampling import Draw, sample_count, sample_sites


def synthesise(work: ServerWork) -> Synthesis:
    codec = make_codec(work.settings.job())

    def load(release: Release, label: int) -> Draw:
        diffusion = model.load_diffusion(release, [label], work.device)
        return lambda count, generator: codec.decode(
            diffusion.sample(label, count, work.settings.sampling, generator)
        )

    counts = class_weights(work, lambda release: model.modelled(release.metadata.job, release.shapes))
    if bundle := model.bundle_of(work.settings.job()):
        sampler = FromPublic(work, bundle, counts, sample_count(work.settings, counts.sum()))
        return sample_sites(work, counts, sampler.load, filtered=True)
    return sample_sites(work, counts, load, filtered=True)
