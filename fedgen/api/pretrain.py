"""Making a bundle from public images."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy

from fedgen import files
from fedgen.config.codec import CodecMethod
from fedgen.config.effects import refuse_idle_pretraining
from fedgen.config.loading import flat
from fedgen.config.public import PretrainSettings
from fedgen.config.settings import Settings
from fedgen.data import sources
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.encoders.model import Encoder
from fedgen.encoders.opening import with_encoder, with_features
from fedgen.encoders.weights import shared_name
from fedgen.errors import FedgenError
from fedgen.privacy.checkpoint import Checkpoint
from fedgen.progress import Notice, Progress
from fedgen.public import store
from fedgen.public.blueprint import make_blueprint
from fedgen.public.bundle import is_finite, read_bundle, write_bundle
from fedgen.public.imported import import_autoencoder, import_denoiser
from fedgen.public.networks import Decodes
from fedgen.public.pretraining import denoiser_steps, pretrain
from fedgen.public.training import Fitter
from fedgen.runs.folder import claim
from fedgen.threads import at_most_threads

_CARD = "bundle.json"
_CHECKPOINT = "checkpoint.safetensors"
_FEWEST_IMAGES = 16


def make_bundle(settings: Settings, out: Path, progress: Progress) -> dict[str, Any]:
    """Give the content of bundle.json. The same call carries on an interrupted one."""
    keep_freed_memory()
    start = time.monotonic()
    device = choose_device(settings.device)
    out = files.user_path(out)
    recipe = settings.pretrain
    refuse_idle_pretraining(settings)
    settings, encoder = with_encoder(settings, progress)
    resolution = encoder.resolution if encoder else None
    if recipe.labels:
        data = sources.read_for_training(settings.data, progress, resolution)
    else:
        data = sources.read_unlabelled(settings.data, progress, ["train"], resolution=resolution)[0]
    if len(data) < _FEWEST_IMAGES:
        raise FedgenError(
            f"{settings.data.source} has only {len(data)} images; give at least {_FEWEST_IMAGES}."
        )
    coder = import_autoencoder(recipe.autoencoder) if recipe.autoencoder else None
    denoiser = import_denoiser(recipe.denoiser) if recipe.denoiser else None
    decodes = _decodes(settings, encoder, data.size) if encoder else None
    manifest, networks = make_blueprint(data, settings, coder, denoiser, decodes)
    if encoder:
        _say_size(manifest.size, data.size, recipe.size, progress)

    given = {f"pretrain.{key}": value for key, value in flat(recipe).items() if encoder or key != "size"}
    given["pretrain.denoiser_steps"] = denoiser_steps(settings)
    given |= {"data.size": "x".join(map(str, data.size)), "data.channels": data.channels}
    given |= {"seed": settings.seed, "public.key_step": manifest.key_step, "images": data.fingerprint()}
    given |= {"codec": settings.codec.encoding} if encoder else {}
    card: dict[str, Any] = {
        "format": 1,
        "name": None,
        "made_from": _without_folders(json.loads(json.dumps(given))),
    }
    with _claimed(out), at_most_threads():
        if (earlier := _earlier(out, card["made_from"])).get("name") and (out / store.FILE).exists():
            if store.name_of(out / store.FILE) != earlier["name"]:
                raise FedgenError(
                    f"{out / store.FILE} is damaged; restore it, or delete it to make it again."
                )
            progress(Notice(f"The bundle in {out} is finished already."))
            return earlier
        files.write_json(out / _CARD, card)
        checkpoint = Checkpoint(out / _CHECKPOINT, hashlib.sha256(json.dumps(given).encode()).hexdigest())
        if encoder:
            data = with_features(data, encoder, settings.device, progress)
        fitter = Fitter(checkpoint, settings.seed, progress)
        base = pretrain(networks.to(device), manifest, data, settings, fitter)
        if not is_finite(networks, base):
            raise FedgenError("The training has diverged; try another seed, with a new --out folder.")
        write_bundle(out / store.FILE, manifest, networks, base)
        card |= {"name": store.name_of(out / store.FILE), "weights": read_bundle(out / store.FILE).weights}
        card |= {"latent": manifest.shape, "seconds": round(time.monotonic() - start, 1)}
        files.write_json(out / _CARD, card := card | {"manifest": manifest.model_dump()})
        (out / _CHECKPOINT).unlink(missing_ok=True)
    return card


def _say_size(drawn: tuple[int, int], read: tuple[int, int], side: int, progress: Progress) -> None:
    text = f"The pictures will be {drawn[0]}×{drawn[1]}"
    if drawn != read:
        progress(Notice(f"{text}; pretrain.size sets their longest side."))
    elif side > max(*read, PretrainSettings().size):
        progress(Notice(f"Warning: {text.lower()}, as the images are read at that size; see data.size."))


def _decodes(settings: Settings, encoder: Encoder, size: tuple[int, int]) -> Decodes:
    features = CodecMethod(
        **settings.codec.model_dump(include={"kind", "weights", "resolution", "features", "layers"})
    )
    name = shared_name(settings.codec.model, encoder.weights.architecture)
    return Decodes(
        codec=features, read_at=size, encoder=name[:200], source=Path(settings.data.source).name[:200]
    )


def _without_folders(made_from: dict[str, Any]) -> dict[str, Any]:
    """A bundle is handed on, so its card tells imported folders apart by a hash, and names no path."""
    models = {key: made_from.get(key) for key in ("pretrain.autoencoder", "pretrain.denoiser")}
    return made_from | {
        key: f"(a folder, {hashlib.sha256(name.encode()).hexdigest()[:16]})"
        for key, name in models.items()
        if name and files.user_path(name).is_dir()
    }


def _claimed(out: Path) -> AcquireReturnProxy:
    with files.writing(out):
        if out.exists() and not (out / _CARD).exists() and (out.is_file() or any(out.glob("[!.]*"))):
            raise FedgenError(f"{out} holds something other than a bundle; give --out a new folder.")
        held = claim(out)
    files.remove_partial(out)
    return held


def _earlier(out: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The card of an earlier call, which must have been the same."""
    if not (out / _CARD).exists():
        return {}
    try:
        card = json.loads((out / _CARD).read_bytes())
        other = next(
            (key for key, value in _without_folders(card["made_from"]).items() if given.get(key) != value),
            None,
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FedgenError(f"{out / _CARD} is damaged or not fedgen's; give --out a new folder.") from error
    if other:
        what = "other images" if other == "images" else f"{other}={card['made_from'][other]}"
        raise FedgenError(f"{out} holds a bundle of {what}; give --out a new folder, or repeat its command.")
    return card
