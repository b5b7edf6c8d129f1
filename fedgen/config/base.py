"""The types that settings are made of."""

import math
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool

# Of stored settings and jobs. It rises with every change to their keys or meaning; see migrations.py.
FORMAT = 2
MAX_CLASSES = 10_000
MAX_SIDE = 4096


def _pair(value: Any) -> Any:
    """Accept `28` and `28x32` as well as `[28, 32]`."""
    if isinstance(value, str):
        sides = value.lower().replace("×", "x").split("x")
        return sides * 2 if len(sides) == 1 else sides
    return (value, value) if isinstance(value, int) else value


def listed(value: Any) -> Any:
    """Accept `a,b` and a lone value as well as `[a, b]`."""
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int) else value


def _typed(value: Any) -> Any:
    """Files and the command line give text, which may spell a number or a truth value."""
    if not isinstance(value, str):
        return value.item() if getattr(value, "shape", None) == () else value
    for kind in (int, float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := kind(value)):
                return number
    return {"true": True, "false": False}.get(value.strip().lower(), value)


Scalar = Annotated[
    StrictBool
    | Annotated[int, Field(gt=-(2**63), lt=2**63)]
    | float
    | Annotated[str, Field(strict=True, max_length=500)]
    | None,
    BeforeValidator(_typed),
]
# The case of a word is free, but not that of MODULE:NAME.
WordOrCode = Annotated[
    str, BeforeValidator(lambda kind: kind.lower() if isinstance(kind, str) and ":" not in kind else kind)
]
Side = Annotated[int, Field(ge=4, le=MAX_SIDE)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_pair)]
Channels = Annotated[Literal[1, 3], BeforeValidator(lambda value: {"1": 1, "3": 3}.get(str(value), value))]
ClassName = Annotated[str, Field(min_length=1, max_length=500)]
Classes = Annotated[
    tuple[ClassName, ...], BeforeValidator(listed), Field(min_length=2, max_length=MAX_CLASSES)
]
SiteName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]
Augmentations = Annotated[tuple[Literal["flip", "shift"], ...], BeforeValidator(listed), Field(max_length=2)]
Width = Annotated[int, Field(ge=1, le=1024)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        validate_default=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        ser_json_inf_nan="strings",
    )
