"""A bundle on disk: one safetensors file, with its manifest as metadata. It may come from anyone."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from fedgen import files
from fedgen.codecs.autoencoder import LearnedCodec
from fedgen.config.settings import Job
from fedgen.data.spool import Array
from fedgen.devices import seeded
from fedgen.errors import FedgenError
from fedgen.formatting import setting
from fedgen.privacy.checkpoint import prefixed
from fedgen.public.networks import FORMAT, Manifest, Networks, network_shapes
from fedgen.release import LARGEST_VALUE

_KEY = "fedgen-bundle"
# A site holds a latent for each of its images.
_MOST_VALUES_FOR_MOMENTS = 2**14
_WHOLE = ("base.labels", "base.marks")


class BundleError(FedgenError):
    """A file is no sound bundle. The message gives the cause as a clause."""


@dataclass(frozen=True, eq=False)
class Base:
    """The knowledge base, with a row for each public image.

    An entry's value is its latent noised by the forward process, which is done afresh for each use.
    `labels` index the manifest's classes, if it has any, and `marks` are hashes of the pixels.
    """

    latents: Tensor
    keys: Tensor
    descriptors: Tensor
    labels: Tensor
    marks: Tensor


def marks_of(images: Array) -> Tensor:
    digests = b"".join(hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in images)
    return torch.from_numpy(np.frombuffer(digests, "<i8").copy())


def write_bundle(path: Path, manifest: Manifest, networks: Networks, base: Base) -> None:
    halved = {name: rows.half() if rows.is_floating_point() else rows for name, rows in vars(base).items()}
    tensors = networks.state_dict() | prefixed("base.", halved)
    plain = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    files.write_bytes(path, safetensors.torch.save(plain, {_KEY: manifest.model_dump_json()}))


@dataclass(frozen=True, eq=False)
class Bundle:
    """One whose header is sound. `weights` counts those of its networks."""

    path: Path
    manifest: Manifest
    weights: int

    @cached_property
    def base(self) -> Base:
        with safetensors.safe_open(self.path, "pt") as file:
            rows = {name: file.get_tensor(f"base.{name}") for name in self.manifest.base_shapes()}
        return Base(
            **{name: one.float() if one.is_floating_point() else one.clone() for name, one in rows.items()}
        )

    def networks(self, device: torch.device) -> Networks:
        """A new copy, frozen and in eval mode."""
        with seeded(0), safetensors.safe_open(self.path, "pt") as file:
            networks = Networks(self.manifest)
            networks.load_state_dict({name: file.get_tensor(name) for name in networks.state_dict()})
        return networks.requires_grad_(False).eval().to(device)

    @cached_property
    def codec(self) -> LearnedCodec:
        return self.networks(torch.device("cpu")).codec

    @cached_property
    def fault(self) -> str | None:
        """Tried on a blank image: failing only on a site's images would show that it has some."""
        manifest = self.manifest
        blank = torch.zeros(1, self.manifest.channels, *self.manifest.size)
        try:
            networks = self.networks(torch.device("cpu"))
            latents = networks.codec(blank)
            condition = networks.components(self.base.keys[:1]) if manifest.decodes else None
            estimates = networks.denoiser.denoise(latents, networks.denoiser.sigmas[:1], condition)
            found = latents.shape[1:], estimates.shape[1:], networks.codec.pixels(estimates).shape
        except Exception:  # diffusers raises many kinds
            return "its networks do not run"
        if found != (manifest.shape, manifest.shape, blank.shape):
            return "its networks do not fit together"
        return None if is_finite(networks, self.base) else "it holds non-finite or absurdly large values"


def is_finite(networks: Networks, base: Base) -> bool:
    """Within the bound that all weights from a server must keep."""
    tensors = (*networks.state_dict().values(), *vars(base).values())
    return all((one.abs() <= LARGEST_VALUE).all() for one in tensors if one.is_floating_point())


def read_bundle(path: Path) -> Bundle:
    """Check the header alone, and allocate nothing that it asks for."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {})[_KEY]
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            found = {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise BundleError("it is cut off, unreadable or not a bundle") from error
    try:
        if (version := files.Versioned.model_validate_json(text).format) > FORMAT:
            raise BundleError(f"it has format {version}, which needs a newer fedgen")
        manifest = Manifest.model_validate_json(text)
        shapes = network_shapes(manifest)
    except (ValidationError, ValueError, IndexError, ZeroDivisionError, RuntimeError) as error:
        raise BundleError("it describes networks that fedgen does not know") from error
    expected = {name: (shape, "F32") for name, shape in shapes.items()}
    for name, shape in manifest.base_shapes().items():
        expected[f"base.{name}"] = shape, "I64" if f"base.{name}" in _WHOLE else "F16"
    if found != expected:
        raise BundleError("its tensors are not those that it describes")
    return Bundle(path, manifest, sum(map(math.prod, shapes.values())))


def misfit(bundle: Bundle, job: Job) -> str | None:
    """The cause, as a clause."""
    made = bundle.manifest
    wanted = job.public
    if made.decodes or job.codec.is_encoder:
        return _misfit_as_a_decoder(made, job)
    if (made.size, made.channels) != (job.size, job.channels):
        theirs, ours = (
            f"data.size={one.size[0]}x{one.size[1]} data.channels={one.channels}" for one in (made, job)
        )
        return f"it was made with {theirs}, and the job has {ours}; pretrain with those, or change the job's"
    if wanted.key_step not in (None, made.key_step):
        return f"its keys are for public.key_step={made.key_step:g}; pretrain again to change that"
    if wanted.retrieval and wanted.value_step > made.key_step:
        return f"public.value_step is above its public.key_step of {made.key_step:g}; lower it"
    return None


def _misfit_as_a_decoder(made: Manifest, job: Job) -> str | None:
    if made.decodes is None:
        return "it cannot draw from an encoder's features; pretrain one with codec.kind=encoder"
    if not job.codec.is_encoder:
        return "it draws from an encoder's features; add codec.kind=encoder"
    other = "it was made for other features"
    if made.decodes.codec.weights != job.codec.weights:
        return f"{other}, those of {made.decodes.encoder}; pretrain with the job's codec.model"
    for name in ("resolution", "layers", "features"):
        theirs, ours = (setting(getattr(codec, name)) for codec in (made.decodes.codec, job.codec))
        if theirs != ours:
            return f"{other}, with codec.{name}={theirs}; pretrain with codec.{name}={ours.replace(' ', '')}"
    if job.public.tune == "moments" and math.prod(made.shape) > _MOST_VALUES_FOR_MOMENTS:
        return "its latents are too large for public.tune=moments; pretrain with a smaller pretrain.size"
    if made.channels != job.channels:
        return f"it was made with data.channels={made.channels}; pretrain with data.channels={job.channels}"
    return None
