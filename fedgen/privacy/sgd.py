"""DP-SGD: sample, clip, add noise, scale."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedgen.errors import PrivacyError
from fedgen.privacy import gradients, mechanism, submodels
from fedgen.privacy.batches import Batches
from fedgen.privacy.layers import has_rule
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.plan import Training
from fedgen.privacy.randomness import SecretStream

# How far a training has come: the number of finished "steps", and the secret "schedule" of its epoch.
Place = dict[str, Tensor]


def noised_gradients(
    model: nn.Module,
    losses: gradients.Losses,
    records: int,
    ledger: Ledger,
    *,
    clip_norm: float,
    noised_count: float,
    views: int = 1,
    start: Place | None = None,
) -> Iterator[Place]:
    """For each of the plan's steps, put a private gradient in every `.grad`, and yield the place after it.

    The true number of `records` serves only to draw batches. The rate comes from the plan and the
    divisor from `noised_count`. An empty batch gets its noise like any other, and so does every parameter
    of every submodel. A training that was cut off can `start` again from a place.
    """
    training = ledger.training()
    divisor = max(1.0, training.sample_rate * noised_count)
    parameters = gradients.trainable(model)
    batches = Batches(records, training, ledger.stream, start["schedule"] if start else None)
    with _sums(model, losses, training, clip_norm, views, ledger.stream) as batch_sum:
        for step in range(int(start["steps"]) if start else 0, training.steps):
            total = torch.cat([block.flatten() for block in batch_sum(batches.of(step))])
            noised = mechanism.add_noise(total, clip_norm, training.noise_multiplier, ledger.stream)
            blocks = noised.div_(divisor).split([parameter.numel() for parameter in parameters])
            for parameter, block in zip(parameters, blocks, strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(block.view(parameter.shape))
            yield {"steps": torch.tensor(step + 1), "schedule": batches.steps}


@contextmanager
def _sums(
    model: nn.Module,
    losses: gradients.Losses,
    training: Training,
    clip_norm: float,
    views: int,
    stream: SecretStream,
) -> Iterator[gradients.GradientSum]:
    if not training.noise_multiplier:
        with gradients.plain_sums(model, losses, views) as sums:
            yield sums
    elif not training.split:
        with gradients.clipped_sums(model, losses, clip_norm, views) as sums:
            yield sums
    else:
        # Opacus would take a layer's gradient from behind the mask, where it is not yet zero.
        if not all(map(has_rule, gradients.trained_layers(model))):
            raise PrivacyError(
                "The network has a layer that cannot be split; leave out submodels and dropout."
            )
        apart, shared = submodels.split_parameters(model, training.split), training.split.shared
        with (
            submodels.in_submodels(model, losses, training.split, stream) as masked,
            gradients.clipped_sums(model, masked, clip_norm, views, apart, shared) as sums,
        ):
            yield sums
