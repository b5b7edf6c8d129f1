"""A strategy is two functions, the site's half and the server's, with the plan and checks that they need."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedgen.codecs.base import Codec, Decoded
from fedgen.codecs.encoder import EncoderCodec, encoder_codec_of
from fedgen.config.settings import Job, Settings
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError
from fedgen.privacy import training
from fedgen.privacy.budget import Budget
from fedgen.privacy.checkpoint import Checkpoint
from fedgen.privacy.clipping.gradients import Losses
from fedgen.privacy.people import MOST_RECORDS
from fedgen.privacy.plan import Plan
from fedgen.privacy.records import Records
from fedgen.privacy.sharing import Layout
from fedgen.progress import Progress
from fedgen.release import Release, Shapes
from fedgen.strategies.gallery import Gallery

# A class counts at a site if its noised count is this many times the count's noise, so rarely an absent one.
EVIDENCE = 4.0


@dataclass(frozen=True)
class SiteWork:
    """What the site's half works with. `on_step` takes the share of the work that is done.

    After the first `round`, `start` has what the server made of the last one, in the shapes of a release.
    `pool` has public images, for a job that needs them. With `untrusted_weights`, those from the server may
    be crafted.
    """

    job: Job
    data: ImageSet
    budget: Budget
    device: torch.device
    on_step: Callable[[float], None]
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    round: int = 1
    start: Mapping[str, Tensor] = field(default_factory=dict)
    pool: ImageSet | None = None
    untrusted_weights: bool = False
    _latents: dict[str, Tensor] = field(default_factory=dict, init=False)

    def latents(self, codec: Codec) -> Tensor:
        """Of the site's images. They are encoded once."""
        if codec.fingerprint not in self._latents:
            self._latents[codec.fingerprint] = codec.latents_of(self.data)
        return self._latents[codec.fingerprint]

    @property
    def ledger(self) -> Budget:
        """The name under which plug-ins know the `budget`."""
        return self.budget

    def by_class(self, name: str, rows: Tensor) -> list[Records]:
        """Charge the plan's entry `name`, and divide `rows` (one for each image) by their labels."""
        labels = torch.tensor(self.data.labels)
        return self.budget.records(name, rows).split_by(labels, len(self.job.classes), 1.0)

    def counts(self) -> Tensor:
        """The noised number of images in each class, paid for by the plan's entry "counts"."""

        def draw() -> dict[str, Tensor]:
            classes = self.by_class("counts", torch.zeros(len(self.data), 0))
            return {"counts": torch.tensor([records.count(1.0) for records in classes])}

        return self.checkpoint.once("counts", draw)["counts"].clone()

    def present(self, counts: Tensor) -> list[int]:
        return present(counts, self.budget.plan)

    def train(self, network: nn.Module, losses: Losses, noised_count: float, learning_rate: float) -> None:
        """Spend the plan's DP-SGD on `network`. `losses` maps indices of images to a loss for each."""
        # Other statistics are drawn afresh after a crash, and a saved training may rest on their old values.
        saved = Checkpoint() if self.budget.charged - {"counts"} else self.checkpoint
        optimiser = training.Optimiser(learning_rate)
        training.train(
            network, losses, len(self.data), noised_count, optimiser, self.budget, saved, self.on_step
        )


@dataclass(frozen=True)
class ServerWork:
    """What the server's half works with: checked releases, in the order of their sites' names."""

    settings: Settings
    releases: Sequence[Release]
    device: torch.device
    progress: Progress


@dataclass(frozen=True, eq=False)
class Latents:
    """All filtered samples, in the strategy's codec, with their `pictures` if a classifier needs those.

    `sites` has the position of each one's release. One past the last stands for several together.
    """

    values: Tensor
    labels: NDArray[np.int64]
    pictures: Decoded | None = None
    sites: NDArray[np.int64] | None = None


@dataclass(frozen=True)
class Synthesis:
    """`images` are the pictures of the first `latents`, if there are any. The filter saw so many `drawn`."""

    images: ImageSet
    drawn: int = 0
    gallery: Gallery | None = None
    latents: Latents | None = None

    @property
    def labels(self) -> NDArray[np.int64]:
        """Of all samples."""
        return self.images.labels if self.latents is None else self.latents.labels


def feature_codec(job: Job) -> EncoderCodec | None:
    """For strategies that make no samples, and so have no use for pictures."""
    return encoder_codec_of(job, pictures=False) if job.codec.is_encoder else None


def rows_clipped_together(job: Job) -> int:
    """The most rows that are clipped as one, and so must be in memory together."""
    return job.views * (MOST_RECORDS if job.privacy.by_person else 1)


def smallest_class(plan: Plan, terms: int = 1) -> float:
    """The least noised count, or sum of so many `terms`, at which a class is taken to be there."""
    return max(1.0, EVIDENCE * math.sqrt(terms) * count_noise(plan))


def count_noise(plan: Plan) -> float:
    return dict(plan.statistics).get("counts", math.inf) ** -0.5


def strength(count: float, plan: Plan) -> float:
    """So many records, over the noise multiplier of all the plan's statistics together."""
    return count * math.sqrt(sum(mu_squared for _, mu_squared in plan.statistics))


def present(counts: Tensor, plan: Plan) -> list[int]:
    """The classes whose noised `counts` stand out from the noise."""
    return (counts >= smallest_class(plan)).nonzero().flatten().tolist()


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """The server's half is either `synthesise`, whose images train the classifier, or `combine`."""

    plan: Callable[[Job], Plan]
    site: Callable[[SiteWork], Mapping[str, Tensor]]
    # Given the job and the shapes that a release claims, the shapes that it must have.
    shapes: Callable[[Job, Shapes], Shapes]
    # Raises a `ReleaseError` if the values of a release of those shapes do not fit together.
    check: Callable[[Release], None] = lambda _: None
    # The layout of the sums whose noise a roster shares.
    shared: Callable[[Job], Layout] = lambda _: {}
    synthesise: Callable[[ServerWork], Synthesis] | None = None
    # Fills an untrained classifier in place.
    combine: Callable[[ServerWork, nn.Module], None] | None = None
    variant: Callable[[Job], dict[str, str]] = lambda _: {}
    # The trainable parameters and the training steps that a job asks of a site, found without allocating.
    workload: Callable[[Job], tuple[int, int]] = lambda _: (0, 0)
    # How the classifier differs from the settings' one, as fields of its card. None takes any classifier.
    card: Callable[[ServerWork], dict[str, Any]] | None = None
    # Makes the next round's start.
    merge: Callable[[ServerWork], Mapping[str, Tensor]] | None = None
    # That of the latents that `synthesise` gives, or that the layers which `combine` fills read.
    codec: Callable[[Job], Codec | None] = lambda _: None
    # By dotted key, the values that it fills in for settings that are left open.
    defaults: Callable[[Job], dict[str, Any]] = lambda _: {}

    def __post_init__(self) -> None:
        if (self.synthesise is None) == (self.combine is None):
            raise FedgenError("A strategy needs one server's half; give it either synthesise or combine.")
