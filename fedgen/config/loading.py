"""Settings from a file, a mapping and KEY=VALUE words, with errors that name the key."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_origin

from pydantic import BaseModel, ValidationError

from fedgen.config.base import FORMAT
from fedgen.config.baselines import plug_in
from fedgen.config.data import ImageSpec
from fedgen.config.keys import flatten, nest
from fedgen.config.migrations import REMOVED, former_readings, upgrade, upgrade_kit
from fedgen.config.public import PREFIX
from fedgen.config.settings import Job, Settings
from fedgen.config.yaml_text import dump_yaml, parse_yaml, read_yaml
from fedgen.errors import FedgenError

Config = str | os.PathLike[str] | Mapping[str, Any] | Settings | None


def flat(settings: BaseModel) -> dict[str, Any]:
    return dict(flatten(settings.model_dump()))


def stated(settings: Settings) -> dict[str, Any]:
    """The values that were given, and not left to their defaults."""
    return dict(flatten(settings.model_dump(exclude_unset=True)))


def differences(one: BaseModel, other: BaseModel) -> list[str]:
    """The dotted keys whose values differ."""
    first = flat(one)
    second = flat(other)
    return [key for key in first | second if first.get(key) != second.get(key)]


_KEYS = tuple(flat(Settings()))
_SECTIONS = {key.partition(".")[0] for key in _KEYS if "." in key} | {"options"}
# In place of the pattern that a value did not match.
_EXPECTED = {
    "device": "auto, cpu, cuda or one such as cuda:1",
    "codec.weights": "sha256: and 64 hexadecimal digits",
    "classifier.kind": "envelopes, cnn, resnet, mlp, linear or MODULE:FUNCTION",
    "strategy": "a name or MODULE:NAME",
    "partition.scheme": "by_client, by_class, even, classes or MODULE:FUNCTION",
    "denoiser.kind": "auto, mlp, conv, unet, none or MODULE:FUNCTION",
}


def given_values(config: Config = None, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """What the user wrote, by dotted key, as yet unchecked."""
    return upgrade(_from_config(config)) | dict(map(_override, overrides))


def load_settings(config: Config = None, overrides: Iterable[str] = ()) -> Settings:
    """The defaults, changed by `config` and then by `overrides`."""
    return _validated(given_values(config, overrides))


def load_kit_settings(path: Path) -> Settings:
    return _validated(upgrade_kit(_from_config(path)))


def readings(settings: Settings) -> list[Settings]:
    """These settings, and what the words that gave them have meant in earlier formats."""
    found = [settings]
    for values in former_readings(stated(settings)):
        with suppress(FedgenError):
            found.append(_validated(values))
    return found


def carrying_on(settings: Settings, stored: Settings, began_in: int) -> Settings:
    """What the same words mean for something `stored`, under the format that it `began_in`.

    The facts of an encoder that are still open are the stored ones, which today's defaults would not give.
    """
    if began_in == FORMAT:
        return settings
    if settings.codec.is_encoder:
        facts = stored.codec.model_dump(include={"weights", "resolution", "layers"})
        left_open = [name for name in facts if getattr(settings.codec, name) is None]
        settings = changed(settings, {f"codec.{name}": facts[name] for name in left_open})
    return min(readings(settings), key=lambda reading: len(differences(reading, stored)))


def _validated(values: Mapping[str, Any]) -> Settings:
    if str(version := values.get("format", FORMAT)) != str(FORMAT):
        raise FedgenError(f"The settings have format {version!s:.20}; install the fedgen that wrote them.")
    checked = {
        key: _checked(key, value) for key, value in values.items() if not (key in _SECTIONS and value is None)
    }
    try:
        return Settings.model_validate(nest(checked))
    except ValidationError as error:
        raise FedgenError(_explain(error, values)) from None


def _checked(key: str, value: Any) -> Any:
    if key.startswith("options."):
        return value
    if key not in _KEYS:
        raise FedgenError(_unknown(key))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return _text(key, value) if isinstance(value, str) else value


def changed(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """A copy with these dotted keys set."""
    return load_settings(stated(settings) | dict(values))


def any_job(settings: Settings) -> Job:
    """The job, with stand-ins for the facts that only files would settle. No plan depends on those."""
    facts = ImageSpec.of(settings.data).filled_from(ImageSpec(("a", "b"), (32, 32), 1)).settings()
    if settings.public.bundle:
        facts["public.bundle"] = PREFIX + "0" * 64
    return changed(settings, facts).job()


def to_yaml(settings: Settings) -> str:
    return dump_yaml(settings.model_dump())


def _from_config(config: Config) -> dict[str, Any]:
    if isinstance(config, Settings):
        return stated(config)
    tree = read_yaml(Path(config).expanduser()) if isinstance(config, str | os.PathLike) else config
    if tree is None:
        return {}
    if not isinstance(tree, Mapping):
        raise FedgenError(f"{str(config)[:200]} holds no settings; write them as lines of 'key: value'.")
    values: dict[str, Any] = {}
    for key, value in flatten(tree):
        if key in values:
            raise FedgenError(f"The setting '{key}' is given twice; keep one.")
        values[key] = value
    return values


def _text(key: str, value: str) -> str:
    """A value as its setting's type should see it. Refuses those that the type would misread."""
    section, _, name = key.rpartition(".")
    owner = type(Settings.model_fields[section].default) if section else Settings
    kind = owner.model_fields[name].annotation
    if kind in (int, int | None) and re.fullmatch(r"[1-9]\d{0,2}\.000", value):
        raise FedgenError(f"The setting {key} cannot be {value}: write {value[:-4]} or {value[:-4]}000.")
    if re.search(r"[\x00-\x1f\x85]", value.rstrip("\n")):
        raise FedgenError(
            f"The setting {key} cannot be {value[:80]!r}: it holds a control character; "
            "put a path with backslashes in single quotes."
        )
    if get_origin(kind) is Literal:
        return value.lower()
    return "inf" if value.lower() == ".inf" else value


def _override(word: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in word.partition("="))
    if not (key and equals):
        raise FedgenError(f"'{word}' is not a setting; write KEY=VALUE, such as privacy.epsilon=1.")
    if value.startswith("[") and value.endswith("]"):
        return key, parse_yaml(value, f"The value of {key}")
    return key, None if value in ("", "null") else value


def _unknown(key: str) -> str:
    if key in REMOVED:
        return f"The setting '{key}' has been removed; leave it out, and see CHANGELOG.md."
    if key in _SECTIONS:
        inside = ", ".join(known for known in _KEYS if known.startswith(f"{key}."))
        return f"'{key}' is a section, not a setting; use one of {inside or 'options.NAME'}."
    name = key.rpartition(".")[2].lower()

    def likeness(known: str) -> float:
        whole = difflib.SequenceMatcher(None, key.lower(), known).ratio()
        return whole + difflib.SequenceMatcher(None, name, known.rpartition(".")[2]).ratio()

    return f"Unknown setting '{key}'; did you mean '{max(_KEYS, key=likeness)}'?"


def _explain(error: ValidationError, values: Mapping[str, Any]) -> str:
    first = error.errors()[0]
    reason = first["msg"].removeprefix("Value error, ")
    key = ".".join(map(str, first["loc"][:2]))
    if key not in values:
        return f"{reason}."
    if key == "strategy" and isinstance(values[key], str):
        plug_in(values[key][:80])
    if key == "data.size" and re.fullmatch(r"\d+ *[,*; ] *\d+", str(values[key])):
        reason = f"should be written as {'x'.join(re.findall('[0-9]+', values[key]))}"
    if key in _EXPECTED:
        reason = f"should be {_EXPECTED[key]}"
    if key.startswith("options.") and "[key]" not in first["loc"]:
        reason = "should be one finite number or, for a strategy of your own, true, false or a short text"
    if "should" in reason:
        reason = "it should" + reason.partition("should")[2].partition(", unable")[0]
    given = "an empty value" if values[key] is None else str(values[key])[:80]
    return f"The setting {key} cannot be {given}: {reason}."
