"""What `flwr run` hands to fedgen's two apps: `--run-config`, `--node-config` and a log."""

import logging
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fedgen import files, strategies
from fedgen.api.public_facts import with_public_facts
from fedgen.config.base import SiteName
from fedgen.config.limits import NO_ROSTER, Limits
from fedgen.config.loading import changed, given_values, load_settings
from fedgen.config.settings import Job, Settings
from fedgen.encoders.opening import owners_model
from fedgen.errors import FedgenError
from fedgen.federation.kits.facts import job_of
from fedgen.privacy.ledger import Ledger
from fedgen.progress import Notice, Progress, Step


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Text = Annotated[str, Field(min_length=1)]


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
        key = str(first["loc"][0])
        fields = {str(field.alias): field for field in cls.model_fields.values()}
        if key not in fields:
            raise FedgenError(f"{cls.option} has the unknown key '{key}'; use {', '.join(fields)}.")
        if key not in values:
            remedy = str(fields[key].description)
            raise FedgenError(f"{cls.option} lacks {key}; {remedy[0].lower()}{remedy[1:]}")
        reason = first["msg"].removeprefix("Value error, ")
        raise FedgenError(
            f"In {cls.option}, {key} cannot be {values[key]!r}: {reason[0].lower()}{reason[1:]}."
        )


class RunConfig(_Scalars):
    """The defaults are in pyproject.toml, where Flower requires them."""

    option = "--run-config"

    config: str = Field(description="Name a settings file, or give an empty text.")
    settings: Words = Field(description="Give KEY=VALUE words, or an empty text.")
    out: Text = Field(description="Name the run's folder.")
    sites: int = Field(strict=True, gt=0, description="Give the number of sites.")
    wait: float = Field(strict=True, gt=0, description="Give the seconds that nodes have to connect.")

    def simulated(self) -> Settings:
        return load_settings({"partition.clients": self.sites} | self._given())

    def deployed(self) -> Settings:
        settings = with_public_facts(load_settings(self._given()))
        job_of(settings)
        strategies.allow(settings.strategy, settings.denoiser.kind)
        return settings

    def _given(self) -> dict[str, Any]:
        return without_shared_noise(given_values(self.config or None, self.settings))


def without_shared_noise(given: dict[str, Any]) -> dict[str, Any]:
    if str(given.get("privacy.noise")).lower() == "shared":
        raise FedgenError(
            "Flower's nodes have no keys of their own, so they cannot share their noise; use `fedgen run`, "
            "or `fedgen server` and `fedgen client`."
        )
    return given


class NodeConfig(_Scalars, Limits):
    """What `fedgen client` takes from its kit and its options."""

    option = "--node-config"

    name: SiteName = Field(description='Name this site, as in name="north".')
    data: Text = Field(description="Give this site's images.")
    config: Text = Field(description="Name a copy of the federation's settings file.")
    state: Text | None = None
    start_over: bool = Field(default=False, strict=True)
    settings: Words = ()

    @model_validator(mode="after")
    def _has_no_roster(self) -> Self:
        without_shared_noise({"privacy.noise": "shared"} if self.roster not in (None, NO_ROSTER) else {})
        return self

    def ledger(self) -> Ledger:
        folder = files.user_path(self.state) if self.state else files.state_folder()
        return Ledger(folder, files.user_path(self.config).with_name(f"{self.name}.used.json"))

    def job(self) -> Job:
        """Read from the site's own file: a server that chose the classes could learn which ones fail."""
        settings = load_settings(self.config)
        if settings.codec.is_encoder:
            settings = changed(settings, {"codec.model": owners_model(settings.codec, self.settings)})
        return job_of(with_public_facts(settings), f"The settings in {self.config}")


log = logging.getLogger("flwr")


def logged() -> Progress:
    """Logs notices, and each task's start and end. A SuperNode's log stays at its site."""
    shown: set[str] = set()

    def show(event: Step | Notice) -> None:
        if isinstance(event, Notice):
            log.info("%s", event.text)
            return
        line = f"{event.task}: {'done' if event.done == event.total else 'started'}"
        if line not in shown:
            shown.add(line)
            log.info("%s", line)

    return show
