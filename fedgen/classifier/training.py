"""Training a classifier on images that need no protection, and applying it."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedgen.classifier.augment import jitter, mix_up, roughen
from fedgen.classifier.features import Features
from fedgen.config.settings import ClassifierSettings
from fedgen.data.images import ImageSet
from fedgen.progress import Progress, Step

# An epoch over stored features costs far less than one over pixels.
_EPOCHS, _EPOCHS_ON_FEATURES = 3, 10
_WARM_UP = 0.1
_LABEL_SMOOTHING = 0.1
_WEIGHT_DECAY = 0.05
_PIXELS_AT_ONCE = 2**16


def as_input(images: NDArray[np.uint8], device: torch.device) -> Tensor:
    """uint8 N×H×W×C to float N×C×H×W in [0, 1], in the plain layout that any module can `view`."""
    pixels = torch.tensor(images, device=device).permute(0, 3, 1, 2)
    return pixels.clone(memory_format=torch.contiguous_format) / 255


def train_classifier(
    model: nn.Module,
    data: ImageSet,
    settings: ClassifierSettings,
    seed: int,
    device: torch.device,
    progress: Progress,
    effort: float = 1,
) -> None:
    """Train for a fixed number of steps and keep the last weights: no held-out data chooses anything."""
    model.to(device).train()
    inputs, rest = _augmented(model, data.images, device)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    order = np.random.default_rng(seed)
    generator = torch.Generator(device).manual_seed(seed)
    batches = math.ceil(len(data) / settings.batch_size)
    usual = _EPOCHS_ON_FEATURES if _has_features(model) else _EPOCHS
    epochs = settings.epochs or round(usual * math.sqrt(effort))
    steps = epochs * batches
    for epoch in range(epochs):
        for index, batch in enumerate(np.array_split(order.permutation(len(data)), batches)):
            step = epoch * batches + index
            done = (step + 0.5) / steps
            rate = min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
            optimizer.param_groups[0]["lr"] = settings.learning_rate * rate
            images = inputs(batch, generator)
            labels = functional.one_hot(torch.from_numpy(data.labels[batch]), len(data.classes)).to(images)
            if settings.mixup:
                images, labels = mix_up(images, labels, settings.mixup, order)
            logits = rest(images)
            optimizer.zero_grad()
            functional.cross_entropy(logits, labels, label_smoothing=_LABEL_SMOOTHING).backward()
            optimizer.step()
            progress(Step("Training the classifier", step + 1, steps))
    model.eval()


def _has_features(model: nn.Module) -> bool:
    return type(model) is nn.Sequential and len(model) > 2 and isinstance(model[2], Features)


def _augmented(
    model: nn.Module, images: NDArray[np.uint8], device: torch.device
) -> tuple[Callable[[NDArray[np.int64], torch.Generator], Tensor], nn.Module]:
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
            shrink, rest = model[0], model[1:]
    return lambda batch, generator: roughen(shrink(as_input(images[batch], device)), generator), rest


@torch.no_grad()
def outputs(model: nn.Module, images: NDArray[np.uint8], device: torch.device) -> Tensor:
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


def probabilities(model: nn.Module, images: NDArray[np.uint8], device: torch.device) -> NDArray[np.float64]:
    return outputs(model, images, device).double().nan_to_num(0).softmax(1).numpy()
