"""The settings that say where images are and how they are read."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from fedgen.config.base import MAX_CLASSES, Channels, Classes, ClassName, Section, Size, listed
from fedgen.config.pattern import checked_patterns, compile_pattern
from fedgen.config.yaml_text import parse_yaml

MAX_SITES = 10_000


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _two(wanted: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        pair = listed(value)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ValueError(f"should be {wanted}")
        return pair

    return BeforeValidator(check)


def _names(value: Any) -> Any:
    """Accept `{old: new, other: null}` as text too."""
    names = parse_yaml(value, "The value of data.rename") if isinstance(value, str) else value
    # YAML takes `{old:new}` for one label without a new name, which would leave that label out.
    has_slip = (
        isinstance(value, str)
        and isinstance(names, dict)
        and [*names.values()].count(None) > value.lower().count("null")
    )
    if has_slip or not isinstance(names, Mapping):
        raise ValueError("should be written as '{old: new, other: null}', with a space after each colon")
    return names


def colour(text: str) -> tuple[int, int, int]:
    """The red, green and blue of `black`, `white`, a grey level or `#rrggbb`."""
    text = {"black": "0", "white": "255"}.get(text.lower(), text)
    if re.fullmatch(r"[0-9]{1,3}", text) and int(text) <= 255:
        return int(text), int(text), int(text)
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        red, green, blue = bytes.fromhex(text[1:])
        return red, green, blue
    raise ValueError("should be black, white, a grey level from 0 to 255, or '#rrggbb' in quotes")


Location = Annotated[str, Field(min_length=1), BeforeValidator(_path_text)]
Locations = Annotated[
    tuple[Location, ...], BeforeValidator(listed), Field(min_length=1, max_length=MAX_SITES)
]
Column = Annotated[str, Field(min_length=1)]
Patterns = Annotated[
    tuple[Column, ...],
    BeforeValidator(listed),
    Field(min_length=1, max_length=100),
    AfterValidator(checked_patterns),
]
Renaming = Annotated[
    dict[ClassName, ClassName | None], BeforeValidator(_names), Field(max_length=MAX_CLASSES)
]


class ImageSpec(NamedTuple):
    """The public facts about a job's images. In settings, one that is yet to be inferred is None."""

    classes: tuple[str, ...] | None
    size: tuple[int, int] | None
    channels: int | None

    @classmethod
    def of(cls, holder: object) -> Self:
        """Of data settings, a job, a set of images or a classifier's card."""
        return cls(*(getattr(holder, name) for name in cls._fields))

    def settings(self) -> dict[str, Any]:
        return {f"data.{name}": fact for name, fact in self._asdict().items()}

    def filled_from(self, other: "ImageSpec") -> "ImageSpec":
        return ImageSpec(
            self.classes or other.classes, self.size or other.size, self.channels or other.channels
        )

    def first_difference(self, other: "ImageSpec") -> str | None:
        return next((key for key, fact in self.settings().items() if fact != other.settings()[key]), None)


class DataSettings(Section):
    """Where the images are and how they are read; see docs/data.md."""

    source: Location = "demo"
    """A named data set, or a path."""
    test: Location | None = None
    """Another source to score on."""
    sites: Locations | None = None
    """One source for each client, in place of `data.source`."""
    site_column: Column | None = None
    """The column that names each image's client."""
    pattern: Patterns | None = None
    """Where the labels are in a path, such as `'{site}/images/{class}/*'`; `'!*_mask*'` leaves files out."""
    file_column: Column | None = None
    """A table's column of files, by heading or by number from 1."""
    label_column: Column | None = None
    """Likewise, its column of labels, or `one-hot` for its columns of 0 and 1."""
    rename: Renaming | None = None
    """Other names for labels, as in `'{tumor: tumour, cyst: tumour, other: null}'`; `null` leaves one out."""
    group: Column | None = None
    """Whose image each is, if not as found by default: a column, a folder level, an array, or `none`."""
    copies: Literal["drop", "keep"] = "drop"
    """A simulation may `keep` exact copies of an image, which weakens that image's guarantee."""
    classes: Classes | None = None
    """2 to 10,000 names. By default they are inferred, as are the size and channels."""
    size: Size | None = None
    """Such as `28` or `28x32`, with sides of 4 to 4,096."""
    channels: Channels | None = None
    """Grey or RGB."""
    range: Annotated[tuple[float, float], _two("two numbers, such as 0,4095")] | None = None
    """The stored values that become 0 and 255 in images deeper than 8 bits, such as `0,4095`."""
    window: Annotated[tuple[float, float], _two("a centre and a width, such as 40,400")] | None = None
    """A DICOM window's centre and width, such as `40,400`."""
    background: str = "black"
    """Behind transparent pixels: `black`, `white`, 0 to 255, or `'#rrggbb'`."""
    unreadable: Literal["error", "skip"] = "error"
    """`skip` leaves out, and lists, images that cannot be read and rows with no label or several."""
    holdout: float = Field(default=0.2, ge=0, lt=1)
    """The share to score on where there is no test or validation split."""
    validation: float = Field(default=0, ge=0, lt=1)
    """For tuning: the share of the training data to score on, in place of any test data."""

    def has_field(self, name: str) -> bool:
        return any(f"{{{name}}}" in one for one in self.pattern or () if not one.startswith("!"))

    def pattern_fields(self, path: str) -> list[dict[str, str]]:
        """The fields of `path` under each pattern that fits it; none if it is excluded."""
        if self.excludes(path):
            return []
        wanted = [compile_pattern(one).fullmatch(path) for one in self.pattern or () if one[:1] != "!"]
        return [match.groupdict() for match in wanted if match] if wanted else [{}]

    def excludes(self, path: str) -> bool:
        return any(one[:1] == "!" and compile_pattern(one).fullmatch(path) for one in self.pattern or ())

    @property
    def has_sites(self) -> bool:
        """Whether one source names the site of each image."""
        return bool(self.site_column) or self.has_field("site")

    @property
    def has_people(self) -> bool:
        """Whether the settings say where each image's person is."""
        return bool(self.group or self.has_field("group")) and not self.has_no_people

    @property
    def has_no_people(self) -> bool:
        """Whether they say that the images are unrelated."""
        return (self.group or "").lower() == "none"

    @property
    def finds_people(self) -> bool:
        """Whether they say neither, so that the source decides."""
        return not (self.group or self.has_field("group"))

    @property
    def folder_level(self) -> int | None:
        return int(self.group) if self.group and self.group.isdecimal() else None

    @property
    def by_patient_id(self) -> bool:
        return re.sub(r"[\W_]", "", self.group or "").lower() == "patientid"

    @field_validator("range")
    @classmethod
    def _range_rises(cls, bounds: tuple[float, float] | None) -> tuple[float, float] | None:
        if bounds and bounds[0] >= bounds[1]:
            raise ValueError("should give the lower value first, such as 0,4095")
        return bounds

    @field_validator("group")
    @classmethod
    def _levels_count_from_one(cls, group: str | None) -> str | None:
        if group and re.fullmatch(r"0+|-[0-9]+", group):
            raise ValueError("should count folders from 1, such as 2 for CLASS/PERSON/")
        return group

    @field_validator("window")
    @classmethod
    def _window_has_width(cls, window: tuple[float, float] | None) -> tuple[float, float] | None:
        if window and window[1] < 1:
            raise ValueError("should give the centre and then a width of at least 1, such as 40,400")
        return window

    @field_validator("background", mode="before")
    @classmethod
    def _background_is_a_colour(cls, value: Any) -> Any:
        colour(str(value).strip())
        return value

    @model_validator(mode="after")
    def _one_natural_split(self) -> Self:
        if self.sites and self.site_column:
            raise ValueError("data.sites and data.site_column should not both be set; keep one")
        return self

    @model_validator(mode="after")
    def _one_tone_scale(self) -> Self:
        if self.range and self.window:
            raise ValueError("data.range and data.window should not both be set; keep one")
        return self
