"""How an encoder is run: by torch on a GPU, and on a CPU by ONNX Runtime in 8 bits, an image to a thread."""

import io
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedgen.encoders.model import Encoder
from fedgen.progress import Notice, Progress

Encode = Callable[[NDArray[np.uint8]], NDArray[np.float32]]

_BATCH = {"cpu": 8, "cuda": 128}
# A smaller encoder would not earn back the seconds that its conversion takes.
_FEWEST_WEIGHTS = 10**6
# Rounding's mean squared error on the probes, as a share of their features' variance.
_MOST_ERROR = 0.05

_converting = threading.Lock()
_converted: dict[str, Encode | None] = {}


@dataclass(frozen=True)
class Runtime:
    """`encode` maps exactly `batch` images (N×H×W×C) to features. So many `threads` may call it at once."""

    encode: Encode
    batch: int
    threads: int = 1


def precision_on(device: torch.device, encoder: Encoder) -> torch.dtype:
    """The fastest that suits them both."""
    if device.type == "cpu" and sum(map(torch.numel, encoder.parameters())) >= _FEWEST_WEIGHTS:
        return torch.int8
    return _fastest_float(device)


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
    """An encoder that 8 bits do not suit stays in floating point. No image has a say in that."""
    encoder.to(device)
    if precision == torch.int8:
        name = setting(encoder, shape, device, precision)
        with _converting:
            if name not in _converted:
                _converted.clear()
                _converted[name] = _checked(encoder, shape, progress)
            if encode := _converted[name]:
                return Runtime(encode, 1, torch.get_num_threads())
        precision = _fastest_float(device)
    return Runtime(partial(_in_torch, encoder, precision), _BATCH[device.type])


@torch.inference_mode()
def _in_torch(encoder: Encoder, precision: torch.dtype, images: NDArray[np.uint8]) -> NDArray[np.float32]:
    return encoder(_Pixels()(torch.from_numpy(images).to(encoder.mean.device)), precision).cpu().numpy()


class _Pixels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2).float() / 255


def _checked(encoder: Encoder, shape: tuple[int, ...], progress: Progress) -> Encode | None:
    probes = _probes(shape)
    exact = _in_torch(encoder, torch.float32, probes)
    try:
        encode = _in_onnx_runtime(encoder, probes[:1])
        rounded = np.concatenate([encode(probe[None]) for probe in probes])
    except Exception as error:  # The exporter and the runtime raise many kinds.
        cause = f"ONNX cannot express it ({type(error).__name__})"
    else:
        if np.square(rounded - exact).mean() <= _MOST_ERROR * exact.var(0, ddof=1).mean():
            return encode
        cause = "8 bits would change its features too much"
    progress(
        Notice(f"The encoder {encoder.weights.name} runs in floating point, which is slower, as {cause}.")
    )
    return None


def _probes(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Three made-up images that differ widely: tiles, a fine mosaic and a blur."""
    *size, channels = shape
    colours = torch.rand(1, channels, 24, 24, generator=torch.Generator().manual_seed(0))
    kinds = ((3, "nearest"), (24, "nearest"), (8, "bilinear"))
    pictures = [functional.interpolate(colours[..., :side, :side], size, mode=mode) for side, mode in kinds]
    return (255 * torch.cat(pictures)).byte().permute(0, 2, 3, 1).contiguous().numpy()


def _in_onnx_runtime(encoder: Encoder, example: NDArray[np.uint8]) -> Encode:
    import onnx
    import onnxruntime

    from fedgen.encoders import int8

    whole = nn.Sequential(_Pixels(), encoder).eval()
    traced = io.BytesIO()
    # Where it fails, the exporter would print the whole graph, and it has no switch for that.
    with warnings.catch_warnings(action="ignore"), mock.patch.object(torch._C, "_jit_onnx_log"):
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
    return lambda image: session.run(None, {"image": image})[0]
