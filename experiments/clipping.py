"""Time a step of DP-SGD beside Opacus and a step without privacy.

python experiments/clipping.py [--seconds S] [--device cuda] [MODEL ...]

A step is whole: forward, backward, clipping, noise and Adam. The ways take turns, and each figure is a
median. fedgen draws its noise from AES, where Opacus uses torch's faster, guessable generator.
"""

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from diffusers import UNet2DModel
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import Tensor, nn
from torch.nn import functional

from fedgen.classifier.networks import make_network
from fedgen.config.codec import CodecMethod
from fedgen.config.loading import load_settings
from fedgen.config.settings import Job
from fedgen.data.images import ImageSet
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.diffusion.denoisers import MixtureDenoiser
from fedgen.diffusion.networks import ConvNet, Mlp, through_unet
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.privacy import sgd
from fedgen.privacy.budget import Budget
from fedgen.privacy.clipping.gradients import trainable
from fedgen.privacy.plan import Plan, Training
from fedgen.privacy.randomness import SecretStream
from fedgen.public.blueprint import make_blueprint
from fedgen.public.conditions import COMPONENTS
from fedgen.public.networks import Decodes
from fedgen.public.tuning import tunable


class UNet(nn.Module):
    def __init__(self, channels: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.unet = UNet2DModel(
            in_channels=channels,
            out_channels=channels,
            block_out_channels=widths,
            down_block_types=("DownBlock2D",) * len(widths),
            up_block_types=("UpBlock2D",) * len(widths),
            layers_per_block=1,
            norm_num_groups=8,
            num_class_embeds=10,
        ).to(memory_format=torch.channels_last)

    def forward(self, inputs: Tensor, level: Tensor, labels: Tensor) -> Tensor:
        return self.unet(inputs, 1000 * level, class_labels=labels).sample


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = make_network("cnn", (28, 28), 1, 10)

    def forward(self, inputs: Tensor, level: Tensor, labels: Tensor) -> Tensor:
        return self.network(inputs)


class DefaultDenoiser(nn.Module):
    """As a site with two classes trains it: each one's mixture in closed form, plus the residual network."""

    def __init__(self) -> None:
        super().__init__()
        self.network = Mlp(48, (64,), 10)
        self.mixture = Mixture(torch.ones(12) / 12, torch.randn(12, 48), torch.randn(12, 48, 48) / 7)
        self.denoiser: list[MixtureDenoiser] = []

    def forward(self, inputs: Tensor, level: Tensor, labels: Tensor) -> Tensor:
        if not self.denoiser:  # in a list, as Opacus refuses a module with buffers
            mixture = self.mixture.to(inputs.device)
            self.denoiser.append(MixtureDenoiser({0: mixture, 1: mixture}, self.network))
        return self.denoiser[0].denoise(inputs, 0.3 + level, labels % 2)


class Decoder(nn.Module):
    """The default decoder of colour pictures, with what `public.tune` lets a site train."""

    def __init__(self, tune: str) -> None:
        super().__init__()
        settings = load_settings({"codec.kind": "encoder", "public": {"bundle": "unread", "tune": tune}})
        images = ImageSet(np.zeros((1, 32, 32, 3), np.uint8), np.zeros(1, np.int64), tuple("0123456789"))
        decodes = Decodes(codec=CodecMethod(kind="encoder"), read_at=(32, 32), encoder="", source="")
        public = make_blueprint(images, settings, None, None, decodes)[1].denoiser
        public.unet.conv_out.reset_parameters()
        job = Job.model_construct(public=settings.public, classes=images.classes, seed=0)
        self.unet = tunable(public, job).unet.train()

    def forward(self, inputs: Tensor, level: Tensor, labels: Tensor) -> Tensor:
        condition = torch.cat([level[:, None].expand(-1, COMPONENTS), functional.one_hot(labels, 10)], 1)
        return through_unet(self.unet, 2, inputs, 1000 * level, condition)


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    batch: int
    views: int = 1


CASES = {
    "default-denoiser": Case(DefaultDenoiser, (48,), 600),
    "decoder-adapters": Case(lambda: Decoder("adapters"), (12, 16, 16), 60),
    "decoder-all": Case(lambda: Decoder("all"), (12, 16, 16), 60),
    "latent-unet": Case(lambda: UNet(4, (32, 64)), (4, 8, 8), 128),
    "latent-unet-8-views": Case(lambda: UNet(4, (32, 64)), (4, 8, 8), 128, 8),
    "pixel-unet": Case(lambda: UNet(1, (32, 64, 64)), (1, 28, 28), 64),
    "conv-denoiser": Case(lambda: ConvNet(2, 1, (12, 12, 12), 10), (2, 28, 28), 180),
    "cnn-classifier": Case(Classifier, (1, 28, 28), 256),
}

# From a model and some records' indices to their losses.
Losses = Callable[[nn.Module, Tensor], Tensor]


def plain(model: nn.Module, losses: Losses, case: Case, rows: int) -> Iterator[None]:
    """Gradients are accumulated over parts of so many `rows`, which can be faster than one large pass."""
    optimizer = _adam(model)
    while True:
        optimizer.zero_grad()
        for part in torch.arange(case.batch).split(max(1, rows // case.views)):
            (losses(model, part).sum() / case.batch).backward()
        yield optimizer.step()


def fedgen(model: nn.Module, losses: Losses, case: Case) -> Iterator[None]:
    optimizer = _adam(model)
    budget = Budget(Plan((), Training("", 1, 10**9, 1), (), 1, 1e-5), SecretStream())
    for _ in sgd.noised_gradients(
        model,
        lambda batch: losses(model, batch),
        case.batch,
        budget,
        clip_norm=1,
        noised_count=case.batch,
        views=case.views,
    ):
        yield optimizer.step()


def opacus_hooks(model: nn.Module, losses: Losses, case: Case, rows: int) -> Iterator[None]:
    """Opacus has no views, so each record's are summed before it clips."""
    hooked = GradSampleModule(model, loss_reduction="sum")
    optimizer = DPOptimizer(_adam(model), **_noise(case))
    parts = torch.arange(case.batch).split(max(1, rows // case.views))
    while True:
        for part in parts:
            optimizer.zero_grad()
            losses(hooked, part).sum().backward()
            for parameter in model.parameters() if case.views > 1 else ():
                parameter.grad_sample = parameter.grad_sample.unflatten(0, (-1, case.views)).sum(1)
            optimizer.signal_skip_step(part is not parts[-1])
            optimizer.step()
        yield


def opacus_ghost(model: nn.Module, losses: Losses, case: Case) -> Iterator[None]:
    hooked = GradSampleModuleFastGradientClipping(model, loss_reduction="sum", max_grad_norm=1)
    optimizer = DPOptimizerFastGradientClipping(_adam(model), **_noise(case))
    while True:
        optimizer.zero_grad()
        DPTensorFastGradientClipping(
            hooked, optimizer, losses(hooked, torch.arange(case.batch)), "sum"
        ).backward()
        yield optimizer.step()


def _adam(model: nn.Module) -> torch.optim.Adam:
    """At so low a rate that the weights, and with them the work, stay alike in all ways."""
    return torch.optim.Adam(trainable(model), lr=1e-7)


def _noise(case: Case) -> dict[str, object]:
    return {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": 1, "loss_reduction": "sum"}


def measure(case: Case, seconds: float, device: torch.device) -> dict[str, float]:
    """The median time of a step in each way, which for some is the best of two sizes of part and layouts."""
    model, rows = case.build().to(device), case.batch * case.views
    inputs = torch.randn(case.batch, case.views, *case.shape, device=device)
    levels, labels = torch.rand(inputs.shape[:2], device=device), torch.randint(10, inputs.shape[:2])

    def losses(network: nn.Module, batch: Tensor) -> Tensor:
        given = (values[batch].flatten(0, 1).to(device) for values in (inputs, levels, labels))
        return (network(*given) - 1).square().reshape(len(batch), -1).mean(1)

    sizes = {min(rows, 128), 32 if len(case.shape) > 1 else rows} if device.type == "cpu" else {rows}
    ways = [("fedgen", fedgen(copy.deepcopy(model), losses, case))]
    ways += [("plain", plain(copy.deepcopy(model), losses, case, size)) for size in sizes]
    for layout in (torch.channels_last, torch.contiguous_format)[: len(case.shape)]:
        copies = [copy.deepcopy(model).to(memory_format=layout) for _ in range(3)]
        ways += [("hooks", opacus_hooks(copies.pop(), losses, case, size)) for size in sizes]
        if case.views == 1:  # its norms cannot take in several rows
            ways.append(("ghost", opacus_ghost(copies.pop(), losses, case)))

    times: list[list[float]] = [[] for _ in ways]
    while len(times[0]) < 4 or sum(map(sum, times)) < seconds:
        for (_, steps), taken in zip(ways, times, strict=True):
            start = time.perf_counter()
            next(steps)
            if device.type == "cuda":
                torch.cuda.synchronize()
            taken.append(time.perf_counter() - start)
    medians = [(statistics.median(taken[1:]), name) for (name, _), taken in zip(ways, times, strict=True)]
    return {name: median for median, name in sorted(medians, reverse=True)}


def main() -> None:
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(CASES))
    parser.add_argument("--seconds", type=float, default=20, help="for each model")
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    print("model,weights,plain_ms,opacus_hooks_ms,opacus_ghost_ms,fedgen_ms,faster_than_opacus,times_plain")
    for name in given.models or CASES:
        found = measure(CASES[name], given.seconds, choose_device(given.device))
        weights = sum(parameter.numel() for parameter in trainable(CASES[name].build()))
        ways = ("plain", "hooks", "ghost", "fedgen")
        cells = [f"{1000 * found[way]:.1f}" if way in found else "" for way in ways]
        best = min(found["hooks"], found.get("ghost", found["hooks"]))
        ratios = f"{best / found['fedgen']:.2f}", f"{found['fedgen'] / found['plain']:.2f}"
        print(",".join([name, str(weights), *cells, *ratios]), flush=True)


if __name__ == "__main__":
    main()
