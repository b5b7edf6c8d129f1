"""DP-SGD: sample, clip, add noise, scale."""

from collections.abc import Iterator

from torch import Tensor, nn

from fedgen.privacy import gradients, mechanism
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.randomness import SecretStream


def poisson_batch(records: int, sample_rate: float, stream: SecretStream) -> Tensor:
    """The indices of a batch that each record joins independently."""
    return (stream.uniform(records) < sample_rate).nonzero().flatten()


def noised_gradients(
    model: nn.Module,
    losses: gradients.Losses,
    records: int,
    ledger: Ledger,
    *,
    clip_norm: float,
    noised_count: float,
    start: int = 0,
) -> Iterator[int]:
    """For each of the plan's steps, put a private gradient in every `.grad` and yield the step's number.

    The true number of `records` serves only to draw batches. The rate comes from the plan and the
    divisor from `noised_count`. An empty batch gets its noise like any other. Steps are
    independent, so a training that was cut off can `start` again from its checkpoint.
    """
    training = ledger.training()
    divisor = max(1.0, training.sample_rate * noised_count)
    parameters = gradients.trainable(model)
    sums = (
        gradients.clipped_sums(model, losses, clip_norm)
        if training.noise_multiplier
        else gradients.plain_sums(model, losses)
    )
    with sums as batch_sum:
        for step in range(start, training.steps):
            batch = poisson_batch(records, training.sample_rate, ledger.stream)
            for parameter, total in zip(parameters, batch_sum(batch), strict=True):
                noised = mechanism.add_noise(total, clip_norm, training.noise_multiplier, ledger.stream)
                parameter.grad = (noised / divisor).to(parameter.dtype)
            yield step
