"""Training a classifier on samples that need no protection, and applying it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedgen.classifier.augment import jitter, mix_up, roughen
from fedgen.classifier.calibration import scale_from_samples
from fedgen.classifier.discriminant import fit_discriminant
from fedgen.classifier.features import Features
from fedgen.classifier.networks import Standardise, encoder_codec_in
from fedgen.codecs.base import Images, as_input
from fedgen.config.running import ClassifierSettings
from fedgen.data.spool import Array
from fedgen.progress import Progress, Step

# An epoch over stored features costs far less than one over pixels.
_EPOCHS, _EPOCHS_ON_FEATURES, _EPOCHS_ON_LATENTS, _EPOCHS_ON_EXACT_LATENTS = 3, 10, 6, 15
_EPOCHS_IF_SEPARABLE = 2
# In units of the latents' spread.
_JITTER, _LEAST_JITTER, _MOST_JITTER = 0.7, 0.05, 0.8
_LEAST_RIDGE = 0.05
_WARM_UP = 0.1
_LABEL_SMOOTHING = 0.1
_WEIGHT_DECAY = 0.05
_PIXELS_AT_ONCE = 2**16
_ROWS_AT_ONCE = 4096


# A batch's varied inputs, from its indices.
Inputs = Callable[[NDArray[np.int64], torch.Generator], Tensor]


@dataclass(frozen=True)
class Trainer:
    """Trains for a fixed number of steps and keeps the last weights: no held-out data chooses anything."""

    settings: ClassifierSettings
    classes: int
    seed: int
    device: torch.device
    progress: Progress
    effort: float = 1

    def on_images(self, model: nn.Module, images: Images, labels: NDArray[np.int64]) -> None:
        inputs, rest = _augmented(model.to(self.device), images, self.device)
        _fit(self, rest, inputs, labels, _EPOCHS_ON_FEATURES if _has_features(model) else _EPOCHS)
        model.eval()

    def on_latents(
        self, model: nn.Module, latents: Tensor, labels: NDArray[np.int64], strength: float
    ) -> float:
        """For a model from `make_head`. It gives the calibrated scale. `strength` is a usual class's.

        The noisier its statistics were, the more noise the latents get, so that the head does not trust their
        errors. A linear head is found in closed form, and trained further only if a setting of training is
        changed.
        """
        codec, standardise, *layers = model.to(self.device).children()
        cast(Standardise, standardise).fit(latents)
        noise = min(_MOST_JITTER, max(_LEAST_JITTER, _JITTER * (latents.shape[1] / strength) ** (1 / 3)))

        def inputs(batch: NDArray[np.int64], generator: torch.Generator) -> Tensor:
            return jitter(standardise(latents[batch].to(self.device)), generator, noise)

        is_linear = len(layers) == 1
        rows = standardise(latents.to(self.device)).cpu()
        if is_linear:
            ridge = max(_LEAST_RIDGE, noise**2)
            fit_discriminant(layers[0], rows, torch.from_numpy(labels), self.classes, ridge)
        if is_trained := not is_linear or self.settings != ClassifierSettings(kind=self.settings.kind):
            epochs = _EPOCHS_ON_LATENTS if math.isfinite(strength) else _EPOCHS_ON_EXACT_LATENTS
            epochs = _EPOCHS_IF_SEPARABLE if codec.separable else epochs
            _fit(self, nn.Sequential(*layers), inputs, labels, epochs)
        model.eval()
        return scale_from_samples(
            nn.Sequential(*layers), rows, torch.from_numpy(labels), noise, noise * is_trained
        )


def _fit(trainer: Trainer, model: nn.Module, inputs: Inputs, labels: NDArray[np.int64], epochs: int) -> None:
    settings = trainer.settings
    seed = trainer.seed
    device = trainer.device
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    order = np.random.default_rng(seed)
    generator = torch.Generator(device).manual_seed(seed)
    batches = math.ceil(len(labels) / settings.batch_size)
    epochs = settings.epochs or max(1, round(epochs * math.sqrt(trainer.effort)))
    steps = epochs * batches
    for epoch in range(epochs):
        for index, batch in enumerate(np.array_split(order.permutation(len(labels)), batches)):
            step = epoch * batches + index
            done = (step + 0.5) / steps
            rate = min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
            optimizer.param_groups[0]["lr"] = settings.learning_rate * rate
            images = inputs(batch, generator)
            targets = functional.one_hot(torch.from_numpy(labels[batch]), trainer.classes).to(images)
            if settings.mixup:
                images, targets = mix_up(images, targets, settings.mixup, order)
            logits = model(images)
            optimizer.zero_grad()
            functional.cross_entropy(logits, targets, label_smoothing=_LABEL_SMOOTHING).backward()
            optimizer.step()
            trainer.progress(Step("Training the classifier", step + 1, steps))


def _has_features(model: nn.Module) -> bool:
    return type(model) is nn.Sequential and len(model) > 2 and isinstance(model[2], Features)


def _augmented(model: nn.Module, images: Images, device: torch.device) -> tuple[Inputs, nn.Module]:
    """A batch's varied inputs, and the layers that take them.

    Augmentation belongs behind the layers that learn nothing: it is cheaper there, and not averaged away.
    """
    shrink: nn.Module = nn.Identity()
    rest = model
    if type(model) is nn.Sequential:
        if _has_features(model):
            features = outputs(model[:3], images, device)
            return lambda batch, generator: jitter(features[batch].to(device), generator), model[3:]
        if isinstance(model[0], nn.AvgPool2d):
            shrink = model[0]
            rest = model[1:]
    return lambda batch, generator: roughen(shrink(as_input(images[batch], device)), generator), rest


@torch.no_grad()
def outputs(model: nn.Module, images: Images, device: torch.device) -> Tensor:
    """A row for each image, of which there must be at least one."""
    model.to(device).eval()
    size = max(1, _PIXELS_AT_ONCE // (images.shape[1] * images.shape[2]))
    first = model(as_input(images[:size], device))
    # Parts kept in a list would lie among each pass's freed temporaries, and fragment the heap.
    rows = first.new_empty((len(images), *first.shape[1:]), device="cpu")
    rows[:size] = first
    for at in range(size, len(images), size):
        rows[at : at + size] = model(as_input(images[at : at + size], device))
    return rows


def probabilities(
    model: nn.Module, images: Array, device: torch.device, progress: Progress
) -> NDArray[np.float64]:
    """The softmax of the logits, which is not calibrated."""
    if encoder_codec_in(model):
        return with_latents(model, images, device, progress)[0]
    return _softmax(outputs(model, images, device))


@torch.no_grad()
def with_latents(
    head: nn.Module, images: Array, device: torch.device, progress: Progress
) -> tuple[NDArray[np.float64], Tensor]:
    """The `probabilities` of a model that starts with a codec, and the images' latents in that."""
    codec, *layers = head.to(device).eval().children()
    latents = (
        encoder.encode(images, progress)
        if (encoder := encoder_codec_in(head))
        else outputs(codec, images, device)
    )
    logits = [nn.Sequential(*layers)(part.to(device)).cpu() for part in latents.split(_ROWS_AT_ONCE)]
    return _softmax(torch.cat(logits)), latents


def _softmax(logits: Tensor) -> NDArray[np.float64]:
    return logits.double().nan_to_num(0).softmax(1).numpy()
