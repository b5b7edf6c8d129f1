"""The synthetic latents that sites adapt with. The guarantee covers them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from fedgen import files
from fedgen.classifier.adaptation import Examples
from fedgen.classifier.choice import Card
from fedgen.codecs.base import VectorCodec
from fedgen.config.base import SiteName
from fedgen.data.images import resized
from fedgen.data.spool import view
from fedgen.errors import FedgenError
from fedgen.formatting import listing
from fedgen.partitioners import group
from fedgen.public import store as bundles
from fedgen.runs.folder import RunFolder
from fedgen.runs.synthetic import read_synthetic
from fedgen.strategies import strategy_named
from fedgen.strategies.base import Synthesis

_KEY = "fedgen.latents"
_SAMPLES = 16_000
_FEWEST_OF_A_CLASS = 100


class _Facts(BaseModel):
    format: Literal[1] = 1
    classes: tuple[str, ...]
    codec: str
    sites: tuple[SiteName, ...]


@dataclass(frozen=True, eq=False)
class SiteLatents:
    """`origins` index the `facts.sites`. Any other number stands for several sites, or an unknown one."""

    values: NDArray[np.float16]
    labels: NDArray[np.int64]
    origins: NDArray[np.int64]
    facts: _Facts

    def for_site(self, name: str | None) -> Examples:
        """Those of the other sites, or without a `name` all."""
        if name is not None and name not in self.facts.sites:
            raise FedgenError(
                f"The classifier was not made of a release of {name!r}; its sites are "
                f"{listing(self.facts.sites)}."
            )
        others = (
            np.ones(len(self.labels), bool) if name is None else self.origins != self.facts.sites.index(name)
        )
        return Examples(torch.from_numpy(self.values[others]), self.labels[others])

    def write(self, path: Path) -> None:
        arrays: dict[str, NDArray] = {"latents": self.values, "labels": self.labels, "origins": self.origins}
        files.write_bytes(path, safetensors.numpy.save(arrays, {_KEY: self.facts.model_dump_json()}))


def of_run(run: RunFolder, card: Card, codec: VectorCodec) -> SiteLatents | None:
    """A choice from its samples, which is the same each time. None if it has no samples."""
    if not run.synthetic.exists():
        return None
    if run.settings.public.bundle:
        bundles.recover(run.settings.public.bundle, run.home, run.path)
    synthesis = read_synthetic(run.synthetic, strategy_named(run.settings.strategy).codec(run.settings.job()))
    return chosen_from(synthesis, card, codec, run.state.pooled_sites)


def chosen_from(synthesis: Synthesis, card: Card, codec: VectorCodec, sites: tuple[str, ...]) -> SiteLatents:
    """For a classifier that reads pixels, the samples' pictures are encoded anew."""
    latents = synthesis.latents
    labels = latents.labels if latents and card.front else synthesis.images.labels
    order = np.random.default_rng(0).permutation(len(labels))
    most = max(_FEWEST_OF_A_CLASS, _SAMPLES // len(card.classes))
    chosen = order[np.concatenate([one[:most] for one in group(labels[order], len(card.classes))])]
    values = (
        latents.values[chosen]
        if latents and card.front
        else codec.encode(resized(view(synthesis.images.images, chosen), card.size))
    )
    origins = np.full(len(chosen), -1) if latents is None or latents.sites is None else latents.sites[chosen]
    facts = _Facts(classes=card.classes, codec=codec.fingerprint, sites=sites)
    return SiteLatents(values.half().numpy(), labels[chosen], origins, facts)


def read_facts(path: Path) -> _Facts:
    try:
        with safetensors.safe_open(path, "np") as file:
            return _Facts.model_validate_json((file.metadata() or {}).get(_KEY, ""))
    except (OSError, ValidationError, safetensors.SafetensorError) as error:
        raise FedgenError(
            f"{path} is damaged, holds no latents or is from a newer fedgen; fetch it again."
        ) from error


def read_latents(path: Path, card: Card, codec: VectorCodec) -> SiteLatents:
    """The file may come from anyone."""
    facts = read_facts(path)
    arrays = safetensors.torch.load_file(path)
    rows = (arrays.get("labels", torch.zeros(0)).numel(),)
    wanted = {"latents": (torch.float16, (*rows, *codec.shape))}
    wanted |= dict.fromkeys(("labels", "origins"), (torch.int64, rows))
    if not (
        (facts.classes, facts.codec) == (card.classes, codec.fingerprint)
        and {name: (one.dtype, one.shape) for name, one in arrays.items()} == wanted
        and arrays["latents"].isfinite().all()
        and ((arrays["labels"] >= 0) & (arrays["labels"] < len(card.classes))).all()
    ):
        raise FedgenError(f"{path} does not fit the classifier beside it; fetch both again.")
    return SiteLatents(arrays["latents"].numpy(), arrays["labels"].numpy(), arrays["origins"].numpy(), facts)
