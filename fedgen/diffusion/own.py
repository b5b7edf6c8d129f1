"""A user's own denoising network, `denoiser.kind=MODULE:FUNCTION`.

A job, a release, a run or a kit can hold that name, and none of them makes fedgen import it. Only `allow`
does, and it is called with what the user of this process has named.
"""

import copy
from collections.abc import Callable
from functools import cache

import torch
from torch import nn

from fedgen.errors import FedgenError, summary
from fedgen.privacy.clipping import gradients
from fedgen.user_code import imported

_ROUNDING = 1e-3
_allowed: dict[str, Callable[..., object]] = {}


def allow(kind: object) -> None:
    """Import the function that `kind` names, if it names one."""
    if isinstance(kind, str) and ":" in kind:
        _allowed[kind] = imported(kind, "denoiser")


def build(kind: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    """It is first tried on made-up latents, so that one that cannot be trained privately costs no budget."""
    if kind not in _allowed:
        raise FedgenError(
            f"This job uses a denoiser of its author's, {kind}, which is imported only if you name it; "
            f"if you trust that code, add denoiser.kind={kind} (to `fedgen sample`, --denoiser {kind})."
        )
    with torch.device("cpu"):
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            _try(kind, _allowed[kind], shape, classes)
        return _built(kind, _allowed[kind], shape, classes)


def _built(kind: str, function: Callable[..., object], shape: tuple[int, ...], classes: int) -> nn.Module:
    try:
        network = function(shape, classes)
    except Exception as error:
        raise FedgenError(
            f"The denoiser {kind} could not be built ({summary(error)}); "
            "give a function of (shape, classes) that returns a torch module."
        ) from error
    if not isinstance(network, nn.Module):
        raise FedgenError(f"The denoiser {kind} is a {type(network).__name__}; return a torch.nn.Module.")
    return network


@cache
def _try(kind: str, function: Callable[..., object], shape: tuple[int, ...], classes: int) -> None:
    from opacus.validators import ModuleValidator  # takes seconds to import

    network = _built(kind, function, shape, classes)
    if errors := ModuleValidator.validate(network.train(), strict=False):
        raise FedgenError(f"Opacus cannot train the denoiser {kind} privately: {summary(errors[0])}")
    if not gradients.trainable(network):
        raise FedgenError(f"The denoiser {kind} has no trainable parameters; unfreeze some.")

    rows = max(3, classes)
    inputs = torch.randn(rows, *shape), torch.rand(rows), torch.arange(rows) % classes

    def losses(batch: torch.Tensor) -> torch.Tensor:
        found = network(*(one[batch] for one in inputs))
        if found.shape != (len(batch), *shape):
            raise ValueError(f"it gave the shape {tuple(found.shape)} for {len(batch)} latents")
        return found.flatten(1).sum(1)

    # A last layer that starts at zero would hide what the others do.
    for parameter in gradients.trainable(network):
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    before = copy.deepcopy(network.state_dict())
    try:
        together = network(*inputs)[:1]
        alone = network(*(one[:1] for one in inputs))
        with gradients.clipped_sums(network, losses, 1.0) as batch_sum:
            batch_sum(torch.arange(rows))
    except Exception as error:
        raise FedgenError(
            f"The denoiser {kind} failed on a trial batch ({summary(error)}); it must map latents "
            f"N×{'×'.join(map(str, shape))}, noise levels N and labels N below {classes} to the shape of "
            "the latents."
        ) from error
    if changed := [name for name, value in network.state_dict().items() if not value.equal(before[name])]:
        raise FedgenError(f"The denoiser {kind} changes its {changed[0]} without noise; use other layers.")
    if (together - alone).norm() > _ROUNDING * together.norm():
        raise FedgenError(
            f"The denoiser {kind} gives another result for a latent by itself than in a batch; "
            "use no layer that mixes rows or draws random numbers, such as dropout."
        )
