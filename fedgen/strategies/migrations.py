"""Releases of earlier formats, in today's terms. No code behind `upgraded` knows of the old forms."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from fedgen import fmf
from fedgen.codecs import codec_of, scattering
from fedgen.codecs.descriptions import Descriptions, descriptions_of
from fedgen.codecs.planes import planes_of
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.prior.released import scale_of
from fedgen.diffusion.prior.scatter import Scatter
from fedgen.errors import ReleaseError
from fedgen.privacy.checkpoint import prefixed
from fedgen.release import FORMAT, LARGEST_VALUE, Release
from fedgen.strategies import feddiff


def upgraded(release: Release) -> Release:
    """It is converted in memory, and has yet to be checked against its job."""
    job = release.metadata.job
    if release.metadata.format == FORMAT:
        return release
    if job.has_prior and release.shapes.get("counts") != (len(job.classes),):
        raise ReleaseError("its tensor 'counts' does not fit the job")
    try:
        if job.strategy == "feddiff":
            release = _with_todays_networks(_with_rows(release))
        if job.has_prior and "prior.all.sums" not in release.shapes:
            release = _from_mixtures(release) if job.strategy == "feddiff" else _from_ridge_moments(release)
        return release
    except (KeyError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ReleaseError("its tensors do not fit the job") from error


def _with_rows(release: Release) -> Release:
    """Format 1 had a tensor for each modelled class, which was named after its label.

    An encoder's magnitudes were those of every frequency, and were empty with `codec.pictures=0`.
    """
    job = release.metadata.job
    modelled = [f"magnitudes.{label}" in release.shapes for label in range(len(job.classes))]
    release = release.changed((), {"modelled": torch.tensor(modelled).float()})
    for name in ("magnitudes", "steering"):
        if parts := release.tensors(f"{name}."):
            rows = torch.stack([parts[str(label)] for label in release.modelled])
            is_used = name in feddiff.row_widths(job) and job.codec.has_pictures
            if is_used and job.codec.is_encoder:
                rows = fmf.bands(rows.clamp(min=0), planes_of(job).shape)
            release = release.changed(prefixed(f"{name}.", parts), {name: rows} if is_used else {})
    return release


def _with_todays_networks(release: Release) -> Release:
    """Beside the prior, a convolutional `denoiser` was the restorer, and a residual one had `axes`."""
    job = release.metadata.job
    if not job.has_prior or job.public.tune != "none":
        return release
    weights = release.tensors("denoiser.")
    old = [name for name in release.shapes if name.startswith(("axes.", "denoiser."))]
    if "first.weight" in weights and weights["first.weight"].ndim == 4 and "axes." not in "".join(old):
        return release.changed(old, prefixed("restorer.", weights))
    notice = "an earlier fedgen trained the denoiser, so samples come from the prior alone" if weights else ""
    return replace(release.changed(old, {}), notice=notice)


def _from_mixtures(release: Release) -> Release:
    """The first sites sent a finished mixture for each class. It stands for the class's clusters."""
    job = release.metadata.job
    codec = descriptions_of(job)
    means = torch.zeros(len(job.classes), *codec.shape)
    for label in release.modelled:
        stored = release.tensors(f"prior.{label}.")
        components, size = stored["means"].shape
        fits = stored["weights"].shape == (components,) and components <= job.prior.components
        if not (fits and codec.envelope_size < size <= codec.shape[0]):
            raise ValueError("The mixture is larger than the job allows.")
        mixture = _in_todays_units(Mixture.from_tensors(stored), codec)
        means[label] = mixture.mean / scale_of(codec)
        release = release.changed((), prefixed(f"prior.{label}.", mixture.tensors()))
    # Their noise was not stated, so the server takes it to be the least that the plan allows.
    return release.changed((), _sums(release, release.tensor("modelled") > 0, means, torch.zeros(len(means))))


def _in_todays_units(mixture: Mixture, codec: Descriptions) -> Mixture:
    """Its coefficients had no weight. Those that the site left out get the grain that rendering gave them."""
    kept = mixture.means.shape[1] - codec.envelope_size
    units = functional.pad(torch.full((kept,), codec.weight), (codec.envelope_size, 0), value=1)
    grain = codec.grain(kept, codec.coefficients).diag()
    factors = [torch.block_diag(one * units[:, None], grain) for one in mixture.factors]
    means = functional.pad(mixture.means * units, (0, len(grain)))
    return Mixture(mixture.weights, means, torch.stack(factors))


def _from_ridge_moments(release: Release) -> Release:
    """`statistics` sent the `means` of the classes that stood out, if any did, and their summed `scatter`."""
    counts = release.tensor("counts")
    size = codec_of(release.metadata.job).shape[0]
    nothing = {"means": torch.full((len(counts), size), -scattering.OFFSET), "mean_noise": 0 * counts}
    old = nothing | release.tensors("")
    if any(old[name].shape != usual.shape for name, usual in nothing.items()):
        raise ValueError("The means are not of the job's shape.")
    means = old["means"] + scattering.OFFSET
    is_held = means.any(1)
    tensors = _sums(release, is_held, means, old["mean_noise"])
    if "scatter" in old:
        total = max(1.0, float(counts[is_held].sum()))
        upper = torch.zeros(size, size)
        upper[*torch.triu_indices(size, size)] = old["scatter"]
        scatter = Scatter(upper.T / total, float(old["noise"]) / total, total)
        tensors |= prefixed("prior.joint.", scatter.tensors())
    return release.changed(("means", "mean_noise", "scatter", "noise"), tensors)


def _sums(release: Release, is_held: Tensor, means: Tensor, noises: Tensor) -> dict[str, Tensor]:
    """For a site that sent nothing of its other classes. Those get no count, and their sums no weight."""
    counts = release.tensor("counts") * is_held
    centre = counts @ means / counts.sum().clamp(min=1)
    return {
        "counts": counts,
        "prior.all.centre": centre,
        "prior.all.sums": counts[:, None] * (means - centre),
        "prior.all.noise": (counts * noises).where(is_held, LARGEST_VALUE),
    }
