"""RAPID: leave the middle of a diffusion trajectory out, and retrieve it from the public knowledge base.

The early steps, from T down to k, settle only the rough shape, and the public model takes them. The nearest
public trajectory at k gives the state at v. Only the late steps, from v down, are trained on private data.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedgen.diffusion import process
from fedgen.diffusion.denoisers import Denoiser
from fedgen.privacy.randomness import SecretStream
from fedgen.public.networks import Manifest, Networks

_LATENT_PIXELS_AT_ONCE = 2**14
_FEWEST_QUERIES = 64
_KEY_LEVELS = 500


def rows_at_once(shape: tuple[int, ...]) -> int:
    return max(1, _LATENT_PIXELS_AT_ONCE // math.prod(shape[-2:]))


@torch.no_grad()
def keys_of(public: Networks, latents: Tensor, noise: Tensor, key_step: float) -> Tensor:
    """h(z_k) for each latent, by the forward process with this `noise`."""
    return public.extractor(public.denoiser.estimate(latents, noise, key_step))


def trajectory_keys(
    public: Networks, count: int, steps: int, key_step: float, chance: torch.Generator
) -> Tensor:
    """The keys of so many public trajectories from T to k. They serve every site and class."""
    shape = public.codec.shape
    sigmas = process.trajectory(public.denoiser, steps, last=key_step)
    starts = torch.zeros(count, *shape, device=sigmas.device).split(rows_at_once(shape))
    parts = (process.sample(public.denoiser, part, sigmas, None, "ddim", chance) for part in starts)
    return torch.cat([public.extractor(part) for part in parts]).cpu()


def _whole(keys: Tensor) -> Tensor:
    """Whole numbers whose products add up without rounding, so that no tie turns on the size of a batch."""
    return (keys.nan_to_num().clamp(-1, 1) * _KEY_LEVELS).round()


def entries_of(
    manifest: Manifest, labels: Tensor, classes: Sequence[str], alike: Mapping[int, Tensor | None]
) -> dict[int, Tensor]:
    """Of public images with these `labels`, a class has those of its name, or those `alike`, or else all."""
    entries = {}
    for label, chosen in alike.items():
        named = (
            labels == manifest.classes.index(classes[label]) if classes[label] in manifest.classes else None
        )
        if named is not None and named.any():
            chosen = named.nonzero().flatten()
        entries[label] = torch.arange(len(labels)) if chosen is None else chosen
    return entries


@dataclass(frozen=True, eq=False)
class Retrieval:
    """The public images' `latents` and unit `keys`, and the `entries` that each class may retrieve.

    Nothing here is private or is ever changed.
    """

    latents: Tensor
    keys: Tensor
    entries: Mapping[int, Tensor]
    value_step: float

    def found(self, keys: Tensor, labels: Tensor, count: int = 1) -> Tensor:
        """The `count` nearest entries (N×count) of each key's class, or as many as the class has."""
        count = min(count, *(len(self.entries[label]) for label in labels.unique().tolist()))
        keys, labels, found = keys.cpu(), labels.cpu(), torch.empty(len(keys), count, dtype=torch.long)
        for label in labels.unique().tolist():
            chosen = labels == label
            entries = self.entries[label]
            found[chosen] = entries[nearest(_whole(keys[chosen]), _whole(self.keys[entries]), count)]
        return found

    def losses(
        self, denoiser: Denoiser, latents: Tensor, entries: Tensor, condition: Tensor, stream: SecretStream
    ) -> Tensor:
        """Each record's error (N) on the way from its own latent to the value of the entry that it found."""
        towards = (self.latents[entries].to(latents) - latents) / denoiser.sigma_at(self.value_step)
        noise = stream.normal(*latents.shape).to(latents)
        sigma = process.random_sigmas(denoiser, len(latents), stream, self.value_step)
        return process.losses(denoiser, latents, noise + towards, sigma, condition)

    def candidates(self, queries: Tensor, neighbours: int) -> dict[int, Tensor]:
        """The entries that each class's samples start from, each as often as it is retrieved.

        A class takes the trajectories that head for its entries. Others would find only the edge of those.
        """
        heading = nearest(queries, self.keys)[:, 0]
        found = {}
        for label, entries in self.entries.items():
            own = queries[torch.isin(heading, entries)]
            own = own if len(own) >= _FEWEST_QUERIES else queries
            found[label] = self.found(own, torch.full((len(own),), label), neighbours).flatten()
        return found


_QUERIES_AT_ONCE = 256
_KEYS_AT_ONCE = 2**14


def nearest(queries: Tensor, keys: Tensor, count: int = 1) -> Tensor:
    """For each query (N×D), the indices (N×count) of the keys with the largest products, best first.

    A query's row depends on no other query, and one that is not finite still gets some indices.
    """
    found = []
    for part in queries.split(_QUERIES_AT_ONCE):
        scores = part.new_empty(len(part), 0)
        indices = part.new_empty(len(part), 0, dtype=torch.long)
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            products = part @ keys[start : start + _KEYS_AT_ONCE].T
            best, places = products.topk(min(count, products.shape[1]))
            scores = torch.cat([scores, best], dim=1)
            indices = torch.cat([indices, places + start], dim=1)
            scores, kept = scores.topk(min(count, scores.shape[1]))
            indices = indices.gather(1, kept)
        found.append(indices)
    return torch.cat(found)
