"""timm's vision transformer. timm itself needs torchvision, and transformers has no class with all its forms.

Every size is read from the tensors, so a crafted config can allocate nothing.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

MODEL_TYPE = "timm-vit"
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda values: values * torch.sigmoid(1.702 * values),
    "silu": functional.silu,
}


class VitConfig(BaseModel):
    """What the tensors do not tell. `pool` is the class token, or the mean of the patches."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model_type: Literal[MODEL_TYPE] = MODEL_TYPE  # type: ignore[valid-type]
    patch_size: PositiveInt
    num_channels: Literal[1, 3]
    heads: PositiveInt
    activation: Literal[*_ACTIVATIONS]  # type: ignore[valid-type]
    epsilon: PositiveFloat
    pool: Literal["token", "avg"]


class _Tensors:
    """Hands out each tensor once, in float32, so that those that are left over can be refused."""

    def __init__(self, tensors: Mapping[str, Tensor], epsilon: float) -> None:
        self.left = dict(tensors)
        self._epsilon = epsilon

    def take(self, name: str) -> nn.Parameter:
        if name not in self.left:
            raise ValueError(f"its weights lack {name}")
        return nn.Parameter(self.left.pop(name).float())

    def optional(self, name: str) -> nn.Parameter | None:
        """A bias or a scale. With a further axis, it could be broadcast across the images of a batch."""
        if name in self.left and self.left[name].ndim != 1:
            raise ValueError(f"its {name} is not a vector")
        return self.take(name) if name in self.left else None

    def linear(self, name: str) -> nn.Linear:
        weight = self.take(f"{name}.weight")
        layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        layer.weight = weight
        layer.register_parameter("bias", self.optional(f"{name}.bias"))
        return layer

    def norm(self, name: str) -> nn.LayerNorm:
        weight = self.take(f"{name}.weight")
        layer = nn.LayerNorm(len(weight), self._epsilon, device="meta")
        layer.weight = weight
        layer.bias = self.take(f"{name}.bias")
        return layer

    def optional_norm(self, name: str) -> nn.Module:
        return self.norm(name) if f"{name}.weight" in self.left else nn.Identity()


class Block(nn.Module):
    """Attention and an MLP, each with an optional layer scale."""

    def __init__(self, config: VitConfig, tensors: _Tensors, name: str) -> None:
        super().__init__()
        self.config = config
        self.norm1 = tensors.norm(f"{name}.norm1")
        self.qkv = tensors.linear(f"{name}.attn.qkv")
        self.proj = tensors.linear(f"{name}.attn.proj")
        self.scale1 = tensors.optional(f"{name}.ls1.gamma")
        self.norm2 = tensors.norm(f"{name}.norm2")
        self.fc1 = tensors.linear(f"{name}.mlp.fc1")
        self.fc2 = tensors.linear(f"{name}.mlp.fc2")
        self.scale2 = tensors.optional(f"{name}.ls2.gamma")
        self._is_gated = is_gated(self.fc1.weight, self.fc2.weight)
        self._head_width = self.proj.in_features // config.heads

    def forward(self, tokens: Tensor) -> Tensor:
        """N×T×D to the same."""
        shape = (tokens.shape[0], -1, 3, self.config.heads, self._head_width)
        query, key, value = self.qkv(self.norm1(tokens)).reshape(shape).permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + _scaled(self.proj(attended), self.scale1)
        hidden = self.fc1(self.norm2(tokens))
        activation = _ACTIVATIONS[self.config.activation]
        if self._is_gated:
            gate, hidden = hidden.split(self.fc2.in_features, dim=2)
            hidden = activation(gate) * hidden
        else:
            hidden = activation(hidden)
        return tokens + _scaled(self.fc2(hidden), self.scale2)


class Vit(nn.Module):
    """For square images of one `resolution`. It is called as a model of transformers is."""

    prefix: Tensor
    positions: Tensor

    def __init__(self, config: VitConfig, published: Mapping[str, Tensor], resolution: int) -> None:
        super().__init__()
        self.config = config
        tensors = _Tensors(published, config.epsilon)
        self.patch_weight = tensors.take("patch_embed.proj.weight")
        self.patch_bias = tensors.optional("patch_embed.proj.bias")
        registers = [tensors.take("reg_token")] if "reg_token" in published else []
        prefix = torch.cat([tensors.take("cls_token"), *registers], dim=1).detach()
        positions = tensors.take("pos_embed").detach()
        side = patches_along(published)
        placed = positions.shape[1] - side**2
        prefix[:, :placed] += positions[:, :placed]
        grid = positions[:, placed:].mT.unflatten(2, (side, side))
        if (wanted := resolution // config.patch_size) != side:
            grid = functional.interpolate(grid, (wanted, wanted), mode="bicubic", antialias=True)
        self.register_buffer("prefix", prefix)
        self.register_buffer("positions", grid.flatten(2).mT.contiguous())
        self.norm_pre = tensors.optional_norm("norm_pre")
        self.blocks = nn.ModuleList()
        while f"blocks.{len(self.blocks)}.norm1.weight" in published:
            self.blocks.append(Block(config, tensors, f"blocks.{len(self.blocks)}"))
        self.fc_norm = tensors.optional_norm("fc_norm")
        self.norm = nn.Identity() if "fc_norm.weight" in published else tensors.norm("norm")
        if tensors.left:
            raise ValueError(f"it has {min(tensors.left)}, which a plain ViT has not")

    def forward(self, pixel_values: Tensor, **_: Any) -> dict[str, Any]:
        patches = functional.conv2d(pixel_values, self.patch_weight, self.patch_bias, self.config.patch_size)
        patches = patches.flatten(2).transpose(1, 2) + self.positions
        states = [self.norm_pre(torch.cat([self.prefix.expand(patches.shape[0], -1, -1), patches], dim=1))]
        for block in self.blocks:
            states.append(block(states[-1]))
        tokens = self.norm(states[-1])
        pooled = (
            tokens[:, 0] if self.config.pool == "token" else tokens[:, int(self.prefix.shape[1]) :].mean(1)
        )
        return {"pooler_output": self.fc_norm(pooled), "hidden_states": states}


def _scaled(values: Tensor, scale: Tensor | None) -> Tensor:
    return values if scale is None else values * scale


def is_gated(first: Tensor, second: Tensor) -> bool:
    """Of the weights of an MLP's two layers. In a gated one, the first gives the gate and then the values."""
    return first.shape[0] == 2 * second.shape[1]


def patches_along(tensors: Mapping[str, Tensor]) -> int:
    """A side of the images that a model was trained on.

    Before the patches' positions come none, the class token's, or those of it and the registers.
    """
    count = tensors["pos_embed"].shape[1]
    registers = tensors["reg_token"].shape[1] if "reg_token" in tensors else 0
    sides = [side for side in range(1, math.isqrt(count) + 1) if count - side**2 in (0, 1, 1 + registers)]
    if len(sides) != 1:
        raise ValueError(f"its {count} positions do not make one square")
    return sides[0]
