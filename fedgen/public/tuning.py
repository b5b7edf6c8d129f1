"""Which weights of a public denoiser a site trains. Only those are in its release."""

import copy

from torch import Tensor, nn

from fedgen.config.settings import Job
from fedgen.devices import seeded
from fedgen.public.networks import PublicDenoiser

_ADAPTED = ("conv1", "conv2", "to_q", "to_k", "to_v")


class Adapted(nn.Module):
    """A frozen layer plus a product of low rank that starts at zero (LoRA; Hu et al., arXiv 2106.09685)."""

    def __init__(self, layer: nn.Linear | nn.Conv2d, rank: int) -> None:
        super().__init__()
        self.layer = layer
        outputs, inputs = layer.weight.shape[:2]
        self.down: nn.Module
        self.up: nn.Linear | nn.Conv2d
        if isinstance(layer, nn.Linear):
            self.down = nn.Linear(inputs, rank, bias=False)
            self.up = nn.Linear(rank, outputs, bias=False)
        else:
            self.down = nn.Conv2d(inputs, rank, 1, bias=False)
            self.up = nn.Conv2d(rank, outputs, 3, padding=1, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layer(inputs) + self.up(self.down(inputs))


class WithClass(nn.Module):
    """A decoder's embedding, for conditions that have a one-hot class after their components."""

    def __init__(self, public: nn.Linear, classes: int) -> None:
        super().__init__()
        self.public = public
        self.classes = nn.Linear(classes, public.out_features, bias=False)
        nn.init.zeros_(self.classes.weight)

    def forward(self, condition: Tensor) -> Tensor:
        components, classes = condition.tensor_split([self.public.in_features], dim=1)
        return self.public(components) + self.classes(classes)


def tunable(public: PublicDenoiser, job: Job) -> PublicDenoiser:
    """A copy that takes the private classes, and at first computes just what the public one does."""
    denoiser = copy.deepcopy(public).requires_grad_(job.public.tune == "all")
    part = job.public.tune
    with seeded(job.seed):
        for block in list(denoiser.modules()):
            if part == "attention" and hasattr(block, "to_q"):
                block.requires_grad_(True)
            for name in _ADAPTED if part == "adapters" else ():
                if isinstance(layer := getattr(block, name, None), nn.Linear | nn.Conv2d):
                    setattr(block, name, Adapted(layer, job.public.rank))
        if (of_components := denoiser.unet.class_embedding) is None:
            embedding = nn.Embedding(len(job.classes), denoiser.embedding_size)
            nn.init.zeros_(embedding.weight)
            denoiser.unet.class_embedding = embedding
        else:
            denoiser.unet.class_embedding = WithClass(of_components, len(job.classes))
    return denoiser.to(public.signal.device)


def tuned_weights(denoiser: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in denoiser.named_parameters() if weight.requires_grad}
