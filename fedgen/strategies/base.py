"""A strategy is two functions, the site's half and the server's, with the plan and checks that they need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedgen.config.settings import Job, Settings
from fedgen.data.images import ImageSet
from fedgen.privacy.checkpoint import Checkpoint
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.plan import Plan
from fedgen.progress import Progress
from fedgen.release import Release, Shapes
from fedgen.strategies.gallery import Gallery


@dataclass(frozen=True)
class SiteWork:
    """What the site's half works with. `on_step` takes the share of the work that is done."""

    job: Job
    data: ImageSet
    ledger: Ledger
    device: torch.device
    on_step: Callable[[float], None]
    checkpoint: Checkpoint = field(default_factory=Checkpoint)


@dataclass(frozen=True)
class ServerWork:
    """What the server's half works with: checked releases, in the order of their sites' names."""

    settings: Settings
    releases: Sequence[Release]
    device: torch.device
    progress: Progress


@dataclass(frozen=True)
class Synthesis:
    """`images` are those that filtering left of the `drawn`."""

    images: ImageSet
    drawn: int
    gallery: Gallery


@dataclass(frozen=True)
class Strategy:
    plan: Callable[[Job], Plan]
    # The fewest images of a class from which one site can contribute anything about it.
    smallest_class: Callable[[Plan], float]
    # The trainable parameters and the training steps that a job asks of a site, found without allocating.
    effort: Callable[[Job], tuple[int, int]]
    site: Callable[[SiteWork], Mapping[str, Tensor]]
    # Given the job and the shapes that a release claims, the shapes that it must have.
    shapes: Callable[[Job, Shapes], Shapes]
    synthesise: Callable[[ServerWork], Synthesis]
    variant: Callable[[Job], dict[str, str]]
