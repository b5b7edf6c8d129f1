"""Running an encoder. On a CPU it is converted to bfloat16 or 8 bits, and threads share out the images."""

import copy
import io
import queue
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedgen.encoders.model import Encoder
from fedgen.progress import Notice, Progress

Encode = Callable[[NDArray[np.uint8]], NDArray[np.float32]]

_CPU_BATCH = 8
_GPU_BATCH = 256
# A GPU's batch of larger images has fewer of them.
_GPU_PIXELS = _GPU_BATCH * 224**2
# Those of a batch, as a hint for the layout of packed weights.
_USUAL_TOKENS = _CPU_BATCH * 145
# A smaller encoder would not earn back the time that its conversion takes.
_FEWEST_WEIGHTS = 10**6
# Rounding's mean squared error on the probes, as a share of their features' variance.
_MOST_ERROR = 0.05

_converting = threading.Lock()
_converted: dict[str, "Runtime | None"] = {}


@dataclass(frozen=True)
class Runtime:
    """`encode` maps exactly `batch` images (N×H×W×C) to features.

    If it `is_serial`, a call uses one core, and several threads may call it at once.
    """

    encode: Encode
    batch: int
    is_serial: bool = False


def precision_on(device: torch.device, encoder: Encoder) -> torch.dtype:
    """The fastest that suits them both."""
    fastest = _fastest_float(device)
    return torch.int8 if fastest == torch.float32 and _is_worth_converting(encoder, device) else fastest


def _is_worth_converting(encoder: Encoder, device: torch.device) -> bool:
    return device.type == "cpu" and sum(map(torch.numel, encoder.parameters())) >= _FEWEST_WEIGHTS


def _fastest_float(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def setting(encoder: Encoder, shape: tuple[int, ...], device: torch.device, precision: torch.dtype) -> str:
    """All that decides the features of an image of this `shape`, beside its pixels."""
    model = [encoder.weights.digest, encoder.resolution, encoder.width, encoder.layers]
    return repr([*model, device.type, precision, shape])


def runtime(
    encoder: Encoder, shape: tuple[int, ...], device: torch.device, precision: torch.dtype, progress: Progress
) -> Runtime:
    """An encoder that its conversion would harm runs as it is. No image has a say in that."""
    encoder.to(device)
    if precision != torch.float32 and _is_worth_converting(encoder, device):
        name = setting(encoder, shape, device, precision)
        with _converting:
            if name not in _converted:
                _converted.clear()
                _converted[name] = _checked(encoder, shape, precision, progress)
            if converted := _converted[name]:
                return converted
        precision = torch.float32
    fitting = _GPU_PIXELS // max(encoder.resolution, *shape) ** 2
    batch = _CPU_BATCH if device.type == "cpu" else min(max(fitting, 1), _GPU_BATCH)
    return Runtime(partial(_in_torch, encoder, precision), batch)


@torch.inference_mode()
def _in_torch(encoder: Encoder, precision: torch.dtype, images: NDArray[np.uint8]) -> NDArray[np.float32]:
    return encoder(_Pixels()(torch.from_numpy(images).to(encoder.mean.device)), precision).cpu().numpy()


class _Pixels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2).float() / 255


def _checked(
    encoder: Encoder, shape: tuple[int, ...], precision: torch.dtype, progress: Progress
) -> Runtime | None:
    probes = _probes(shape)
    exact = _in_torch(encoder, torch.float32, probes)
    try:
        converted = (
            _in_8_bits(encoder, probes[:1]) if precision == torch.int8 else _packed(encoder, precision)
        )
        rounded = np.concatenate([converted.encode(probe[None]) for probe in probes])
    except Exception as error:  # The exporter and the runtimes raise many kinds.
        cause = f"it cannot be converted ({type(error).__name__})"
    else:
        if np.square(rounded - exact).mean() <= _MOST_ERROR * exact.var(0, ddof=1).mean():
            return converted
        cause = "rounding would change its features too much"
    progress(Notice(f"The encoder {encoder.weights.name} runs in float32, which is slower, as {cause}."))
    return None


def _probes(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Three made-up images that differ widely: tiles, a fine mosaic and a blur."""
    *size, channels = shape
    colours = torch.rand(1, channels, 24, 24, generator=torch.Generator().manual_seed(0))
    kinds = ((3, "nearest"), (24, "nearest"), (8, "bilinear"))
    pictures = [functional.interpolate(colours[..., :side, :side], size, mode=mode) for side, mode in kinds]
    return (255 * torch.cat(pictures)).byte().permute(0, 2, 3, 1).contiguous().numpy()


class _PackedLinear(nn.Module):
    """Its weights are put in oneDNN's layout once, where `nn.Linear` has that done at every call."""

    def __init__(self, linear: nn.Linear, precision: torch.dtype) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.to(precision), _USUAL_TOKENS)
        self.bias = None if linear.bias is None else linear.bias.detach().to(precision)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.to(self.weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(tokens, self.weight, self.bias, "none", [], "")


def _packed(encoder: Encoder, precision: torch.dtype) -> Runtime:
    """Its weights are cast beforehand, but for the norms'. Autocast alone would cast them at each call."""
    shared: dict[int, Any] = {id(encoder.weights): encoder.weights}
    for module in encoder.modules():
        if type(module) is nn.Linear:
            shared[id(module)] = _PackedLinear(module, precision)
        elif not isinstance(module, nn.BatchNorm2d | nn.LayerNorm):
            shared |= {id(one): nn.Parameter(one.to(precision), False) for one in module.parameters(False)}
    idle: queue.SimpleQueue[Encoder] = queue.SimpleQueue()

    def encode(images: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Calls share weights but no modules, in which a library might keep another call's hidden states."""
        try:
            own = idle.get_nowait()
        except queue.Empty:
            own = copy.deepcopy(encoder, dict(shared))
        found = _in_torch(own, precision, images)
        idle.put(own)
        return found

    return Runtime(encode, _CPU_BATCH, is_serial=True)


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """Where it fails, torch's ONNX exporter would print the whole graph, and it has no switch for that."""
    with warnings.catch_warnings(action="ignore"), mock.patch.object(torch._C, "_jit_onnx_log"):
        yield


def _in_8_bits(encoder: Encoder, example: NDArray[np.uint8]) -> Runtime:
    import onnx
    import onnxruntime

    from fedgen.encoders import int8

    whole = nn.Sequential(_Pixels(), encoder).eval()
    traced = io.BytesIO()
    with quiet_exporter():
        torch.onnx.export(
            whole,
            (torch.from_numpy(example),),
            traced,  # type: ignore[arg-type]
            input_names=["image"],
            export_params=False,  # Before they are rounded, they may not fit in ONNX's 2 GB.
            do_constant_folding=False,
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load_from_string(traced.getvalue())
    int8.rewrite(model, {name: tensor.numpy() for name, tensor in whole.state_dict().items()})

    onnxruntime.disable_telemetry_events()  # in case it was imported before fedgen switched that off
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return Runtime(lambda image: session.run(None, {"image": image})[0], 1, is_serial=True)
