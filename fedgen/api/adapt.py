"""`fedgen adapt`: a site's own classifier. It reads the site's images without noise, and sends nothing."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedgen import files
from fedgen.api import out_files
from fedgen.api.deployed_site import OWN_SETTINGS
from fedgen.api.trained import Trained, card_of, classifier_file, features_for, for_source, run_of
from fedgen.classifier import adaptation, storage
from fedgen.classifier.adaptation import Examples
from fedgen.classifier.choice import Card, Own, Reading, codec_for_sites
from fedgen.classifier.familiarity import Familiarity
from fedgen.classifier.training import probabilities
from fedgen.codecs.base import VectorCodec
from fedgen.codecs.encoder import EncoderCodec
from fedgen.config.loading import given_values
from fedgen.config.settings import Settings
from fedgen.data import overlap
from fedgen.data.images import ImageSet
from fedgen.data.partition import hold_out_by_class
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.errors import FedgenError
from fedgen.federation.site_images import read_site_splits
from fedgen.formatting import listing
from fedgen.progress import Notice, Progress, silent
from fedgen.runs import site_latents
from fedgen.runs.folder import Companions
from fedgen.runs.result import Comparison
from fedgen.runs.site_scores import compare, own_classifiers

_SETTINGS = (*(key for key in OWN_SETTINGS if key.startswith("data.")), "data.test", "data.holdout", "device")


@dataclass(frozen=True)
class Adaptation:
    """`comparison` is None if there were too few images to score on. The site has none of the `unseen`.

    `onnx` is None if ONNX cannot express the classifier.
    """

    file: Path
    onnx: Path | None
    weight: float
    unseen: tuple[str, ...]
    comparison: Comparison | None = field(repr=False)
    held_out: bool

    @property
    def scores(self) -> dict[str, float]:
        """The scores `federated`, `alone` and `adapted`, in the comparison's `measure`."""
        return self.comparison.accuracies if self.comparison else {}


def adapt(
    model: Trained,
    data: Any,
    out: str | os.PathLike[str],
    *,
    site: str | None = None,
    settings: Mapping[str, Any] | None = None,
    classifier: Own | None = None,
    progress: Progress = silent,
) -> Adaptation:
    """Train a site's own classifier on its `data` and the other sites' samples, and write it to `out`.

    **It is not private.** `model` is a run, or a fetched classifier with its latents beside it. `data` is a
    path, `(images, labels)` or a data set, which `settings` such as `{"data.group": 2}` say how to read.
    `site` is the site's name in the run, whose own samples are then left out.
    """
    keep_freed_memory()
    path = classifier_file(model)
    if os.fspath(out).endswith(("/", os.sep, ".onnx")) or files.user_path(out).is_dir():
        raise FedgenError(f"The classifier cannot be called {out}; give a file, such as own.safetensors.")
    out = files.user_path(out)
    onnx = Companions.of(out).onnx
    for target, kind in ((out, "adapted"), (onnx, "adapted onnx")):
        out_files.require_free(target, kind)
        files.require_writable(target)
    federated, card = storage.load_classifier(path, classifier)
    reading = for_source(card_of(model), data, settings, progress)
    codec = codec_for_sites(federated, card)
    _check(reading, given_values(settings))
    latents_beside = _latents_beside(model, card, codec)
    synthetic = latents_beside.for_site(site)
    is_pooled = card.sharing and len(synthetic.labels) == len(latents_beside.labels)
    if site is None or is_pooled or (latents_beside.origins < 0).all():
        unknown = "its roster shared its noise" if is_pooled else "the run does not say whose each sample is"
        cause = unknown if site else "no --site is given"
        progress(
            Notice(
                f"Warning: this site's own samples are used too, as {cause}; that flatters the validation."
            )
        )
    device = choose_device(reading.device)
    train, test, kept = _read(reading, data, progress)
    if card.unit == "group" and train.people is None:
        progress(
            Notice(
                "Warning: the run protects people, but these images name nobody. If anyone has several, "
                "the validation and any held-out scores are too high; set data.group."
            )
        )

    comparison = None
    adapted = None
    with features_for(model, progress):
        real = Examples(_encoded(codec.to(device), train, progress), train.labels, train.people)
        if test:
            latents = _encoded(codec, test, progress)
            predicted = {"federated": probabilities(federated, test.images, device, progress)}
    if test:
        models = own_classifiers(real.subset(kept), synthetic, len(card.classes))
        adapted = models["adapted"]
        predicted |= {kind: one.probabilities(latents) for kind, one in models.items()}
        comparison = compare(test, predicted, own_images=True, weight=adapted.weight)
    if adapted is None or len(kept) < len(train):
        adapted = adaptation.adapt(real, synthetic, len(card.classes))

    held = set(train.labels.tolist())
    drawn = set(synthetic.labels.tolist())
    own_card = Card(
        network="adapted",
        reading=Reading.of(reading.data),
        unlearned=tuple(name for at, name in enumerate(card.classes) if at not in held | drawn),
        front=card.front_for_sites,
        landmarks=adapted.landmarks,
        calibration=adapted.calibration,
        **card.model_dump(include={"classes", "size", "channels"}),
    )
    own = nn.Sequential(codec, *adapted.layers).cpu().eval()
    # Samples of a classifier that reads pixels are pictures, which real images need not resemble.
    known = [real, synthetic] if card.front else [real]
    groups = torch.cat([torch.tensor(one.labels) + at * len(card.classes) for at, one in enumerate(known)])
    familiarity = None
    if card.front or drawn <= held:  # or else it would flag the classes that the site lacks
        familiarity = Familiarity.of(codec, torch.cat([one.latents.float() for one in known]), groups)
    storage.delete_onnx(onnx)  # an earlier one must not outlast its classifier
    storage.save_classifier(out, own, own_card, familiarity)
    exported = onnx if storage.export_onnx(onnx, own, own_card, progress) else None
    if lost := own_card.unlearned:
        progress(Notice(f"Warning: neither this site nor the samples have {listing(lost)}."))
    unseen = tuple(card.classes[at] for at in sorted(drawn - held))
    return Adaptation(out, exported, adapted.weight, unseen, comparison, len(kept) < len(train))


def _check(settings: Settings, given: Mapping[str, Any]) -> None:
    if unused := [key for key in given if key not in _SETTINGS]:
        raise FedgenError(f"Adapting has no use for {unused[0]}; it takes {', '.join(_SETTINGS)}.")
    if settings.data.has_sites:
        raise FedgenError("data.pattern names several sites; give only this site's images, without {site}.")


def _latents_beside(model: Trained, card: Card, codec: VectorCodec) -> site_latents.SiteLatents:
    path = classifier_file(model)
    beside = Companions.of(path).latents
    if card.is_adapted:
        raise FedgenError(f"{path} is adapted already; give the federation's classifier.")
    if not beside.exists() and (run := run_of(model)):
        if found := site_latents.of_run(run, card, codec):
            return found
        raise FedgenError(
            f"{run.path} was made by {run.settings.strategy}, which has no samples to adapt with."
        )
    if beside.exists():
        return site_latents.read_latents(beside, card, codec)
    raise FedgenError(
        f"{beside} is missing; fetch again, or copy the run's classifier.latents.safetensors to that name. "
        "Only a strategy that makes samples has that file."
    )


def _read(settings: Settings, data: Any, progress: Progress) -> tuple[ImageSet, ImageSet | None, np.ndarray]:
    """All training images, the images to score on, and the indices of the former that are not held out."""
    train, test = read_site_splits(settings.data, progress, data)
    if not len(train):
        raise FedgenError(f"No image has one of the classes {listing(train.classes)}; set data.rename.")
    if test:
        return train, test, np.arange(len(train))
    one_site = np.zeros(len(train), np.int64)
    kept, held = hold_out_by_class(train.labels, one_site, settings.data.holdout, 0, train.people)
    test = train.subset(held)
    return train, test.where(overlap.unseen(train.subset(kept), test, settings.data, progress)), kept


def _encoded(codec: VectorCodec, data: ImageSet, progress: Progress) -> Tensor:
    return codec.encode(data.images, progress) if isinstance(codec, EncoderCodec) else codec.latents_of(data)
