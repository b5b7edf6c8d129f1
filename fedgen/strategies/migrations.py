"""Releases of earlier formats, in today's terms. No code behind `upgraded` knows of the old forms."""

from dataclasses import replace

import torch

from fedgen.errors import ReleaseError
from fedgen.privacy.checkpoint import prefixed
from fedgen.release import FORMAT, Release


def upgraded(release: Release) -> Release:
    """It is converted in memory, and has yet to be checked against its job."""
    if release.metadata.format == FORMAT or release.metadata.job.strategy != "feddiff":
        return release
    try:
        return _with_todays_networks(_with_rows(release))
    except (KeyError, IndexError, RuntimeError, ValueError) as error:
        raise ReleaseError("its tensors do not fit the job") from error


def _with_rows(release: Release) -> Release:
    """Format 1 had a tensor for each modelled class, which was named after its label."""
    modelled = [f"magnitudes.{label}" in release.shapes for label in range(len(release.metadata.job.classes))]
    release = release.changed((), {"modelled": torch.tensor(modelled).float()})
    for name in ("magnitudes", "steering"):
        if parts := release.tensors(f"{name}."):
            rows = torch.stack([parts[str(label)] for label in release.modelled])
            release = release.changed(prefixed(f"{name}.", parts), {name: rows})
    return release


def _with_todays_networks(release: Release) -> Release:
    """Beside the prior, a convolutional `denoiser` was the restorer, and a residual one had `axes`."""
    job = release.metadata.job
    if not job.pools_moments or job.public.tune != "none":
        return release
    weights = release.tensors("denoiser.")
    old = [name for name in release.shapes if name.startswith(("axes.", "denoiser."))]
    if "first.weight" in weights and weights["first.weight"].ndim == 4 and "axes." not in "".join(old):
        return release.changed(old, prefixed("restorer.", weights))
    notice = "an earlier fedgen trained its denoiser, so it is sampled from its prior" if weights else ""
    return replace(release.changed(old, {}), notice=notice)
