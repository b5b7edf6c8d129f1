"""Today's releases for a stored run."""

from dataclasses import replace

from fedgen.api.simulation.preparing import prepare
from fedgen.progress import silent


def answer_anew(run, site):
    """Replace a simulated site's stored release with one that today's code makes from the same images."""
    simulation = prepare(run / "config.yaml")
    if simulation.sites.encoder:
        simulation = replace(simulation, sites=simulation.sites.encoded(silent))
    release = simulation.site(site, silent).answer("job", simulation.settings.job())
    (run / "releases" / f"{site}.safetensors").write_bytes(release)
