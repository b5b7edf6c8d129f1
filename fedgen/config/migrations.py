"""What earlier releases stored, in today's terms. No code behind these functions knows of the old forms.

Settings and jobs of format 1 do not state it. They list every setting, and have a `revision` of 1 (mostly
unstated) or 2. Values may still be text or crafted, since they are validated afterwards.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from fedgen.config.base import FORMAT
from fedgen.config.effects import idle_settings
from fedgen.config.keys import flatten, is_among, nest
from fedgen.config.pattern import compile_pattern
from fedgen.config.settings import Settings

Values = Mapping[str, Any]

REMOVED = ("revision", "privacy.shared")
# Only a full listing of format 1 has all of these.
_LISTED = {"privacy.shared", "denoiser.ema", "local.pool_epochs", "fedcvae.latent", "public.key_step"}
# Revision 1 filled these in for every strategy, also for those that never read them.
_FIRST_DEFAULTS = {
    "prior.dimensions": 256,
    "denoiser.kind": "conv",
    "denoiser.steps": 100,
    "sampling.retrieved": 0.7,
    "dense.steps": 8,
    "dense.learning_rate": 0.02,
    "dense.student_rate": 0.002,
    "dense.warm_start": False,
}
# These defaults are left open today, and still come to the same values.
_LEFT_OPEN = {"pretrain.denoiser_steps": "1200", "sampling.neighbours": "8"}
_TUNING = ("public.tune", "public.rank", "public.steer")
_OF_PARTS = ("codec", "prior", "denoiser", "public", "sampling", "fmf", "privacy")


def upgrade(values: Values) -> dict[str, Any]:
    """Settings by dotted key. Any that fedgen did not write in an earlier format are left as they are.

    Those without `data.copies` are from before fedgen looked for people and copies by itself.
    """
    if not values.keys() >= _LISTED:
        return dict(values)
    if "data.holdout" in values and "data.copies" not in values:
        values = _without_safe_defaults(values)
    if "dense.steps" in values and str(values.get("revision", 1)) == "1":
        values = {"dense.warm_start": False, **values}
    if "revision" not in values and str(values.get("ray.gpus")) in ("0", "0.0"):
        values = _without(values, "ray.gpus")  # the first release's default
    return _converted(values) | {"format": FORMAT}


def upgrade_kit(values: Values) -> dict[str, Any]:
    """A kit fixes the sites' job, and not how the images of its later runs are read."""
    upgraded = upgrade({"data.copies": "drop", **values})
    if "data.copies" not in values:
        del upgraded["data.copies"]
    return upgraded


def upgrade_job(tree: Any) -> Any:
    """A job, or whole settings, as nested sections."""
    if not isinstance(tree, Mapping) or "format" in tree:
        return tree
    return nest(upgrade(dict(flatten(tree))))


def upgrade_card(card: Any) -> Any:
    """A classifier's card. No classifier reads the latents of today's `pixels`, or leaves its layers open."""
    match card:
        case {"front": {"codec": {"kind": "pixels"} as codec} as front}:
            return card | {"front": front | {"codec": codec | {"kind": "rgb"}}}
        case {"front": {"codec": {"kind": "encoder"} as codec} as front} if codec.get("layers") is None:
            return card | {"front": front | {"codec": codec | {"layers": ()}}}
    return card


def former_preprocessing(inputs: Values) -> dict[str, Any]:
    """What format 1 read of an encoder's preprocessor_config.json. A stored job's hash covers that."""
    read = ("do_normalize", "image_mean", "image_std", "do_rescale", "rescale_factor")
    return {key: value for key, value in inputs.items() if key in read}


def former_readings(given: Values) -> list[dict[str, Any]]:
    """What a command's values have meant in format 1, in today's terms and the latest reading first."""
    tunes = any(key in given for key in _TUNING) or _is_off(given, "public.retrieval")
    is_convolutional = _is_off(given, "prior.enabled") or (given.get("public.bundle") and tunes)
    second = {"denoiser.kind": "conv" if is_convolutional else "mlp", "public.tune": "adapters", **given}
    first = {**_FIRST_DEFAULTS, "public.tune": "adapters", **given}
    if given.get("strategy", "feddiff") not in ("feddiff", "ensemble", "dense"):
        second = first
    readings = [second, _without_safe_defaults(second), _without_safe_defaults(first)]
    return list(map(_converted, readings))


def _without_safe_defaults(values: Values) -> dict[str, Any]:
    has_people = values.get("data.group") or "{group}" in str(values.get("data.pattern"))
    group = values.get("data.group") if has_people else "none"
    return {"privacy.unit": "record", "data.copies": "keep", **values, "data.group": group}


def _converted(values: Values) -> dict[str, Any]:
    """With today's words for the same parts, and without the values that had no effect."""
    values = _without(values, *REMOVED)
    values = _without(values, *(key for key, usual in _LEFT_OPEN.items() if str(values.get(key)) == usual))
    if values.get("codec.kind") == "encoder":
        values = {"codec.layers": (), "codec.pictures": 0.2, **values}
    else:
        values = _without(values, "codec.pictures")
    if values.get("strategy") != "dense":
        values = _without(values, *_filled_in(values, "dense"))
    if values.get("strategy", "feddiff") == "feddiff":
        return _without_idle(_of_feddiff(values))
    return _of_baseline(values)


def _of_feddiff(values: Values) -> dict[str, Any]:
    """`conv` and `unet` stood for tuning beside a bundle, and else for a restorer beside the prior."""
    kind = values.get("denoiser.kind")
    has_bundle = bool(values.get("public.bundle"))
    has_prior = not _is_off(values, "prior.enabled")
    is_tuned = has_bundle and kind in ("conv", "unet")
    converted = dict(values) if is_tuned or kind == "auto" else _without(values, "public.tune")
    if is_tuned or kind == "conv" or (kind == "mlp" and has_prior):
        converted["denoiser.kind"] = "auto"
    elif kind == "unet" and has_prior:
        converted["denoiser.kind"] = "none"
    if values.get("codec.kind") == "pixels" and (has_prior or has_bundle):
        converted["codec.kind"] = "rgb"
    return converted


def _of_baseline(values: Values) -> dict[str, Any]:
    """Only DP-Mix's own pool came from the prior, and `statistics` had a codec of its own."""
    has_prior = values.get("local.pool_share")
    unused = ["public.tune", *_filled_in(values, "denoiser", "sampling")]
    if not has_prior:
        unused += _filled_in(values, "prior")
    if values.get("denoiser.kind") == "mlp":
        unused.append("denoiser.kind")
    converted = _without(values, *unused)
    if values.get("codec.kind") == "pixels" and has_prior:
        converted["codec.kind"] = "rgb"
    if values.get("strategy") == "statistics" and values.get("codec.kind") != "encoder":
        converted = _without(converted, "codec.size") | {"codec.kind": "scattering"}
    return converted


def _without_idle(values: dict[str, Any]) -> dict[str, Any]:
    """Such values are refused today. Leaving one out can make another idle."""
    of_parts = {key: value for key, value in values.items() if is_among(key, _OF_PARTS)}
    of_parts.pop("privacy.epsilon", None)  # YAML's `.inf` is no number yet
    try:
        idle = idle_settings(Settings.model_validate(nest(of_parts)))
    except ValidationError:
        return values
    return _without_idle(_without(values, *idle)) if idle else values


def _filled_in(values: Values, *sections: str) -> list[str]:
    """The sections' keys that have revision 1's defaults."""
    keys = [key for key in _FIRST_DEFAULTS if is_among(key, sections)]
    return [key for key in keys if str(values.get(key)) == str(_FIRST_DEFAULTS[key])]


def _without(values: Values, *names: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not is_among(key, names)}


def _is_off(values: Values, key: str) -> bool:
    return str(values.get(key)).lower() in ("false", "no", "off", "0")


def former_people(patterns: Sequence[str], files: Sequence[str]) -> list[str] | None:
    """Each file's person as a pattern that ends in `{group}_*` once read it, which was up to a number.

    A ledger may know a site's images by those people. None if these patterns meant the same then.
    """
    wanted = [one for one in patterns if not one.startswith("!")]
    if not any(
        "/" not in one.partition("{group}")[2] and one.endswith("*") for one in wanted if "{group}" in one
    ):
        return None
    readers = [compile_pattern(one.replace("{site}", "*").replace("{group}", "{site}")) for one in wanted]
    matches = (next(filter(None, (one.fullmatch(file) for one in readers)), None) for file in files)
    return [(match and match.groupdict().get("site")) or "" for match in matches]
