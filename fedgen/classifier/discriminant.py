"""The linear discriminant: the best classifier of Gaussian classes that have one covariance."""

import torch
from torch import Tensor, nn

# The logit of a class that has no examples.
_ABSENT = -1e4


def set_discriminant(layer: nn.Module, means: Tensor, covariance: Tensor, sizes: Tensor) -> None:
    """Fill a linear `layer`, for classes of these `means` (classes×d) that are as likely as their `sizes`."""
    centre = sizes.to(means) @ means / sizes.sum()
    # The mean of a class that nobody has is noise alone.
    means = means.where(sizes[:, None] > 0, centre)
    slopes = torch.linalg.solve(covariance, (means - centre).T).T
    weight, bias = layer.parameters()
    weight.data.copy_(slopes)
    bias.data.copy_(sizes.log().clamp(min=_ABSENT) - (slopes * (means + centre)).sum(1) / 2)


def fit_discriminant(layer: nn.Module, rows: Tensor, labels: Tensor, classes: int, ridge: float) -> None:
    """To examples, as if each entry had more noise, of the variance `ridge`."""
    sizes = labels.bincount(minlength=classes)
    means = rows.new_zeros(classes, rows.shape[1]).index_add(0, labels, rows) / sizes.clamp(min=1)[:, None]
    offsets = rows - means[labels]
    covariance = (offsets.T @ offsets).double() / len(rows) + ridge * torch.eye(rows.shape[1])
    set_discriminant(layer, means.double(), covariance, sizes.double())
