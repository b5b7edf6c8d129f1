"""DP-SGD: sample, clip, add noise, scale."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedgen.errors import PrivacyError
from fedgen.privacy import mechanism, submodels
from fedgen.privacy.budget import Budget
from fedgen.privacy.clipping import gradients, microbatches
from fedgen.privacy.clipping.layers import has_rule
from fedgen.privacy.people import MOST_RECORDS, People, at_most
from fedgen.privacy.plan import Training
from fedgen.privacy.randomness import SecretStream


class Batches:
    """`steps` has each record's step in the current epoch of balanced sampling.

    It is as secret as the noise. A checkpoint must keep it: drawn again, it could use a record twice in one
    epoch.
    """

    def __init__(self, records: int, training: Training, stream: SecretStream, steps: Tensor | None) -> None:
        self._records = records
        self._training = training
        self._stream = stream
        self.steps = torch.full((records,), -1) if steps is None else steps

    def of(self, step: int) -> Tensor:
        """The indices of a step's records. Steps are asked for in order."""
        epochs = self._training.epochs
        total = self._training.steps
        if not epochs:
            return (self._stream.uniform(self._records) < self._training.sample_rate).nonzero().flatten()
        epoch = ((step + 1) * epochs - 1) // total
        first = epoch * total // epochs
        end = (epoch + 1) * total // epochs
        if step == first:
            self.steps = first + (self._stream.uniform(self._records) * (end - first)).long()
        return (self.steps == step).nonzero().flatten()


# How far a training has come: the number of finished "steps", and the secret "schedule" of its epoch.
Place = dict[str, Tensor]


def noised_gradients(
    model: nn.Module,
    losses: gradients.Losses,
    records: int | Tensor,
    budget: Budget,
    *,
    clip_norm: float,
    noised_count: float,
    views: int = 1,
    untrusted: int | None = None,
    start: Place | None = None,
    name: str | None = None,
) -> Iterator[Place]:
    """For each of the plan's steps, put a private gradient in every `.grad`, and yield the place after it.

    `records` is their number, or the indices of those to use, and serves only to draw batches. If the budget
    has people, a batch is drawn from those, and each one's records are averaged and clipped once.

    The rate comes from the plan and the divisor from `noised_count`. An empty batch gets its noise like any
    other, and so does every submodel. A training that was cut off can `start` again from a place.

    Where weights came from the server, `untrusted` is the most values that a layer holds for one row.
    `name` chooses one of the plan's further trainings.
    """
    # Failing only once a batch has a record would tell whether it has one.
    if not math.isfinite(noised_count):
        raise PrivacyError(f"The noised count must be finite, and is {noised_count}.")
    training = budget.training(name)
    divisor = max(1.0, training.sample_rate * noised_count)
    parameters = gradients.trainable(model)
    used = torch.arange(records) if isinstance(records, int) else records
    people = People.of(used if budget.people is None else budget.people[used])
    batches = Batches(len(people), training, budget.stream, start["schedule"] if start else None)

    def averaged(table: Tensor) -> Tensor:
        return losses(used[table.flatten()]).view(table.shape).mean(1)

    weights = sum(parameter.numel() for parameter in parameters)

    def fixed_size(table: Tensor) -> Iterator[microbatches.Part]:
        rows = microbatches.batch_size_for(divisor * views * table.shape[1], weights, untrusted or 1)
        return microbatches.fixed_size_parts(table, max(1, rows // (views * table.shape[1])), budget.stream)

    divide = fixed_size if untrusted else None
    with _sums(model, averaged, training, clip_norm, views, divide, budget.stream) as batch_sum:
        for step in range(int(start["steps"]) if start else 0, training.steps):
            total = parameters[0].new_zeros(weights)
            for table in people.tables(batches.of(step)):
                blocks = batch_sum(at_most(table, MOST_RECORDS, budget.stream))
                total += torch.cat([block.flatten() for block in blocks])
            noised = mechanism.add_noise(total, clip_norm, training.noise_multiplier, budget.stream)
            scaled = noised.div_(divisor).split([parameter.numel() for parameter in parameters])
            for parameter, block in zip(parameters, scaled, strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(block.view(parameter.shape))
            yield {"steps": torch.tensor(step + 1), "schedule": batches.steps}


@contextmanager
def _sums(
    model: nn.Module,
    losses: gradients.Losses,
    training: Training,
    clip_norm: float,
    views: int,
    divide: gradients.Divide | None,
    stream: SecretStream,
) -> Iterator[gradients.GradientSum]:
    if not training.noise_multiplier:
        with gradients.plain_sums(model, losses, views) as sums:
            yield sums
    elif not training.split:
        with gradients.clipped_sums(model, losses, clip_norm, views, divide=divide) as sums:
            yield sums
    else:
        # Opacus would take a layer's gradient from behind the mask, where it is not yet zero.
        if not all(map(has_rule, gradients.trained_layers(model))):
            raise PrivacyError(
                "The network has a layer that cannot be split; leave out submodels and dropout."
            )
        apart = submodels.split_parameters(model, training.split)
        shared = training.split.shared
        with (
            submodels.in_submodels(model, losses, training.split, stream) as masked,
            gradients.clipped_sums(model, masked, clip_norm, views, apart, shared, divide) as sums,
        ):
            yield sums
