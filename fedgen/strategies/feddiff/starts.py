"""Where sampling begins: at pure noise, as in the paper, or at the prior. `retrieval` has the third start."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from fedgen.codecs.base import Codec, recoded
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.strategies.base import ServerWork, SiteWork
from fedgen.strategies.feddiff.networks import Denoiser, Reverse
from fedgen.strategies.feddiff.priors import Mixtures
from fedgen.strategies.sampling import Counts, Draw


@dataclass(frozen=True)
class Model:
    """Of one site's class: its pooled `mixture`, if there is a prior, and its `reverse` process."""

    label: int
    mixture: Mixture | None
    reverse: Reverse


class Start:
    """Pure noise. Another start may have statistics, with their `shares` of the budget and rows' `widths`."""

    title = "noise"
    shares: Mapping[str, float] = {}
    widths: Mapping[str, int] = {}

    def __init__(self, denoiser: Denoiser, codec: Codec) -> None:
        self.denoiser = denoiser
        self.codec = codec

    def measure(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        return {}

    def draws(self, work: ServerWork, counts: Counts, mixtures: Mixtures | None) -> Callable[[Model], Draw]:
        """Each gives samples in this start's `codec`."""
        return lambda model: self.denoised(model, lambda count, _: torch.zeros(count, *self.codec.shape), 1.0)

    def denoised(self, model: Model, starts: Draw, first: float) -> Draw:
        """`starts` are in the denoiser's codec, and are noised to the share `first` of its schedule."""

        def draw(count: int, chance: torch.Generator) -> Tensor:
            latents = model.reverse(starts(count, chance), first, chance)
            return recoded(latents, self.denoiser.codec, self.codec, chance)

        return draw


class FromPrior(Start):
    title = "prior"

    def __init__(self, denoiser: Denoiser, codec: Codec, of_prior: Codec) -> None:
        super().__init__(denoiser, codec)
        self.of_prior = of_prior

    def draws(self, work: ServerWork, counts: Counts, mixtures: Mixtures | None) -> Callable[[Model], Draw]:
        def sampled(model: Model, codec: Codec) -> Draw:
            mixture = cast(Mixture, model.mixture)
            return lambda count, chance: recoded(mixture.sample(count, chance), self.of_prior, codec, chance)

        def of(model: Model) -> Draw:
            refined = self.denoised(model, sampled(model, self.denoiser.codec), self.denoiser.first_step)
            return mixed(refined, sampled(model, self.codec), self.denoiser.refined(work))

        self.of_prior.to(work.device)
        return of


def mixed(first: Draw, second: Draw, share: float) -> Draw:
    """Each sample is the `first`'s with the chance `share`."""
    if share in (0, 1):
        return first if share else second

    def draw(count: int, chance: torch.Generator) -> Tensor:
        some = int((torch.rand(count, generator=chance) < share).sum())
        parts = [one(size, chance) for one, size in ((first, some), (second, count - some)) if size]
        return torch.cat(parts)[torch.randperm(count, generator=chance)]

    return draw
