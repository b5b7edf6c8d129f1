"""The settings that say where images are and how they are read."""

from pydantic import Field

from fedgen.config.base import Channels, Classes, Section, Size


class DataSettings(Section):
    source: str = Field(default="demo", min_length=1)
    test: str | None = None
    classes: Classes | None = None
    size: Size | None = None
    channels: Channels | None = None
    validation: float = Field(default=0, ge=0, lt=1)
