"""FedDiff at the server: sample each generator in proportion to its noised counts, then filter."""

from fedgen.release import Release
from fedgen.strategies.base import ServerWork, Synthesis
from fedgen.strategies.claims import class_weights
from fedgen.strategies.feddiff import model
from fedgen.strategies.sampling import Draw, sample_sites


def synthesise(work: ServerWork) -> Synthesis:
    def load(release: Release, label: int) -> Draw:
        diffusion = model.load_diffusion(release, [label], work.device)
        return lambda count, generator: diffusion.sample(label, count, work.settings.sampling, generator)

    counts = class_weights(work, lambda release: model.modelled(release.metadata.job, release.shapes))
    return sample_sites(work, counts, load, filtered=True)
