"""The public facts about a data set: its classes, size and channels, stated or else inferred."""

from dataclasses import dataclass

from pydantic import ValidationError

from fedgen.config.base import MAX_CLASSES, MAX_SIDE
from fedgen.config.data import DataSettings
from fedgen.data.classes import require_distinct
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError


@dataclass(frozen=True)
class Facts:
    """`inferred` names the other fields that the settings left open."""

    classes: tuple[str, ...]
    size: tuple[int, int]
    channels: int
    inferred: tuple[str, ...]


def settle(settings: DataSettings, train: ImageSet) -> Facts:
    """Take each fact from the settings or else from `train`, and hold it to the settings' own bounds."""
    facts = Facts(
        classes=settings.classes or train.classes,
        size=settings.size or train.size,
        channels=settings.channels or train.channels,
        inferred=tuple(name for name in ("classes", "size", "channels") if getattr(settings, name) is None),
    )
    require_distinct(facts.classes, "data.classes")
    if not 2 <= len(facts.classes) <= MAX_CLASSES:
        found = "only one class" if len(facts.classes) == 1 else f"{len(facts.classes):,} classes"
        raise FedgenError(f"{settings.source} has {found}; list 2 to {MAX_CLASSES:,} in data.classes.")
    if not _allowed(classes=facts.classes):
        raise FedgenError(f"{settings.source} has an empty or very long class name; give each a short name.")
    if not _allowed(size=facts.size):
        raise FedgenError(
            f"The images in {settings.source} are {facts.size[0]}×{facts.size[1]} pixels; "
            f"set data.size to sides between 4 and {MAX_SIDE}."
        )
    return facts


def _allowed(**values: object) -> bool:
    try:
        DataSettings.model_validate(values)
    except ValidationError:
        return False
    return True
