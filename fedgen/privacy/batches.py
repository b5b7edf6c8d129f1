"""Which records join a step. Each decides for itself and in secret, whatever the others do."""

import torch
from torch import Tensor

from fedgen.privacy.plan import Training
from fedgen.privacy.randomness import SecretStream


class Batches:
    """`steps` has each record's step in the current epoch of balanced sampling.

    It is as secret as the noise. A checkpoint must keep it: drawn again, it could use a record twice in one
    epoch.
    """

    def __init__(self, records: int, training: Training, stream: SecretStream, steps: Tensor | None) -> None:
        self._records, self._training, self._stream = records, training, stream
        self.steps = torch.full((records,), -1) if steps is None else steps

    def of(self, step: int) -> Tensor:
        """The indices of a step's records. Steps are asked for in order."""
        epochs, total = self._training.epochs, self._training.steps
        if not epochs:
            return (self._stream.uniform(self._records) < self._training.sample_rate).nonzero().flatten()
        epoch = ((step + 1) * epochs - 1) // total
        first, end = epoch * total // epochs, (epoch + 1) * total // epochs
        if step == first:
            self.steps = first + (self._stream.uniform(self._records) * (end - first)).long()
        return (self.steps == step).nonzero().flatten()
