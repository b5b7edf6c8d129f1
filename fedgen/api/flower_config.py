"""The scalars that Flower passes on: `--run-config` from the coordinator, `--node-config` from a site."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fedgen.api.bundles import with_bundle
from fedgen.api.encoders import owners_model, with_encoder
from fedgen.config.base import SiteName, listed
from fedgen.config.limits import Limits
from fedgen.config.loading import changed, given_values, load_settings
from fedgen.config.settings import Job, Settings
from fedgen.diffusion import own
from fedgen.encoders.model import Encoder
from fedgen.errors import FedgenError
from fedgen.federation.kits.facts import job_of, with_facts


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(strict=True, ge=0)]
Number = Annotated[float, Field(strict=True)]


class _Scalars(BaseModel):
    """A required key's `description` is the remedy for its absence."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        alias_generator=lambda name: name.replace("_", "-"),
    )
    option: ClassVar[str]

    @classmethod
    def read(cls, values: Mapping[str, object]) -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            # A misspelt key is missing too, and its spelling is the better clue.
            first = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
        key, fields = str(first["loc"][0]), {str(field.alias): field for field in cls.model_fields.values()}
        if key not in fields:
            raise FedgenError(f"{cls.option} has the unknown key '{key}'; use {', '.join(fields)}.")
        if key not in values:
            raise FedgenError(f"{cls.option} lacks {key}; {fields[key].description}.")
        reason = first["msg"].removeprefix("Value error, ")
        raise FedgenError(
            f"In {cls.option}, {key} cannot be {values[key]!r}: {reason[0].lower()}{reason[1:]}."
        )


class RunConfig(_Scalars):
    """The defaults are in pyproject.toml, where Flower requires them."""

    option = "--run-config"

    config: str = Field(description="name a settings file, or give an empty text")
    settings: Words = Field(description="give KEY=VALUE words, or an empty text")
    out: Text = Field(description="name the run's folder")
    sites: Count = Field(gt=0, description="give the number of sites")
    wait: Number = Field(gt=0, description="give the seconds that nodes have to connect")

    def simulated(self) -> Settings:
        return load_settings({"partition.clients": self.sites} | self._given())

    def deployed(self) -> Settings:
        settings = with_bundle(with_facts(with_encoder(load_settings(self._given()))[0]))
        job_of(settings)
        own.allow(settings.denoiser.kind)
        return settings

    def _given(self) -> dict[str, Any]:
        return given_values(self.config or None, self.settings)


class NodeConfig(_Scalars):
    """What `fedgen client` takes from its kit and its options."""

    option = "--node-config"

    name: SiteName = Field(description='name this site, as in name="north"')
    data: Text = Field(description="give this site's images")
    config: Text = Field(description="name a copy of the federation's settings file")
    max_epsilon: Number = Field(description="state the total ε that this site allows, such as 10")
    max_delta: Number = Limits.max_delta
    max_parameters: Count = Limits.max_parameters
    max_steps: Count = Limits.max_steps
    allow_non_private: bool = Field(default=Limits.allow_non_private, strict=True)
    require_group: bool = Field(default=Limits.require_group, strict=True)
    allow_strategy: Annotated[tuple[str, ...], BeforeValidator(listed)] = Limits.allow_strategies
    allow_denoiser: Text | None = None
    state: Text | None = None
    settings: Words = ()

    def limits(self) -> Limits:
        return Limits(
            max_epsilon=self.max_epsilon,
            max_delta=self.max_delta,
            max_parameters=self.max_parameters,
            max_steps=self.max_steps,
            allow_non_private=self.allow_non_private,
            allow_strategies=self.allow_strategy,
            require_group=self.require_group,
            allow_denoiser=self.allow_denoiser,
        )

    def facts(self) -> tuple[Job, Encoder | None]:
        """Read from the site's own file: a server that chose the classes could learn which ones fail."""
        settings = load_settings(Path(self.config))
        if settings.codec.is_encoder:
            settings = changed(settings, {"codec.model": owners_model(settings.codec, self.settings)})
        settings, encoder = with_encoder(settings)
        return job_of(with_bundle(with_facts(settings)), f"The settings in {self.config}"), encoder
