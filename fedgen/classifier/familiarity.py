"""Telling an image that is unlike those trained on, from the samples alone and so at no cost in privacy."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedgen.codecs.base import VectorCodec
from fedgen.codecs.encoder import EncoderCodec
from fedgen.data.spool import Array

# For an encoder: how far a cosine may fall below the usual one, and further for the looser classes.
_FALL, _FALL_IF_LOOSE = 0.08, 0.33
# For other codecs: a squared Mahalanobis distance, over the class's usual one.
_LIMIT = 2.2
_RIDGE = 0.03
_FEWEST, _ONE_IN = 10, 5
_SAMPLES = 24_000
# Of 255. An image with no more contrast is blank.
_BLANK_LEVELS = 2


@dataclass(frozen=True, eq=False)
class Familiarity:
    """A latent is familiar if, times the `whitening`, it is within one of the `centres`' squared `limits`.

    An encoder's features are compared by direction, which the noise on their covariance does not touch.
    """

    centres: Tensor
    limits: Tensor
    whitening: Tensor

    @classmethod
    def of(cls, codec: VectorCodec, latents: Tensor, groups: Tensor) -> "Familiarity | None":
        """From examples, whose `groups` are such as their classes. None if there are too few."""
        kept = (groups.bincount()[groups] >= _FEWEST).nonzero().flatten()
        if not len(kept):
            return None
        if isinstance(codec, EncoderCodec):
            return cls._by_direction(codec.features_in(latents[kept].float()), groups[kept])
        kept = kept[torch.randperm(len(kept), generator=torch.Generator().manual_seed(0))[:_SAMPLES]]
        rows, groups = latents[kept].float(), groups[kept]
        means = _means(rows, groups)
        offsets = rows - means[groups.unique(return_inverse=True)[1]]
        # Some of each group are kept out of the covariance, whose own examples lie nearer than new ones.
        is_kept_out = torch.zeros(len(rows), dtype=torch.bool)
        is_kept_out[groups.argsort(stable=True)[::_ONE_IN]] = True
        covariance, usual = offsets[~is_kept_out].T.double().cov(), codec.spread.cpu().double() ** 2
        covariance += torch.diag(_RIDGE * usual * (covariance.diagonal() / usual).mean().clamp(min=1e-9))
        whitening = torch.linalg.cholesky(covariance).inverse().T.float()
        distances = (offsets[is_kept_out] @ whitening).square().sum(1, keepdim=True)
        return cls(means @ whitening, _LIMIT * _means(distances, groups[is_kept_out])[:, 0], whitening)

    @classmethod
    def _by_direction(cls, features: Tensor, groups: Tensor) -> "Familiarity":
        """Features have length 1, so the length of their mean is their usual cosine with it."""
        means = _means(features, groups)
        usual = min(1, float(means.norm(dim=1).median()))
        least = usual - _FALL - _FALL_IF_LOOSE * (1 - usual)
        return cls(functional.normalize(means), torch.full((len(means),), 2 - 2 * least), torch.zeros(0))

    def fits(self, codec: VectorCodec) -> bool:
        """A stored one may come from anyone."""
        is_encoder = isinstance(codec, EncoderCodec)
        size = codec.settings.features if isinstance(codec, EncoderCodec) else codec.shape[0]
        shapes = self.centres.shape, self.whitening.shape
        return self.limits.ndim == 1 and shapes == (
            (len(self.limits), size),
            (0,) if is_encoder else (size, size),
        )

    def unfamiliar(self, codec: VectorCodec, latents: Tensor, images: Array) -> NDArray[np.bool_]:
        if isinstance(codec, EncoderCodec):
            points = functional.normalize(codec.features_in(latents))
        else:
            points = latents @ self.whitening.float()
        is_near = (torch.cdist(points, self.centres.float()).square() <= self.limits).any(1).numpy()
        return ~is_near | np.array([np.ptp(image, axis=(0, 1)).max() <= _BLANK_LEVELS for image in images])


def _means(rows: Tensor, groups: Tensor) -> Tensor:
    _, places, sizes = groups.unique(return_inverse=True, return_counts=True)
    return rows.new_zeros(len(sizes), rows.shape[1]).index_add(0, places, rows) / sizes[:, None]
