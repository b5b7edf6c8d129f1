"""Check and time fedgen on a GPU. It exits with status 1 if a check fails.

python experiments/gpu.py [--device cuda] [--model FOLDER] [--quick] [WORD ...]

With words, it runs only the checks whose names have one of them.
Only the encoder is downloaded, and its rows are skipped if it cannot be. Runs that show no least
accuracy are too short, or their method too weak on the demo's skewed sites, to be held to one.
`--quick` shrinks everything, to try this script on a CPU.
"""

import argparse
import copy
import gc
import os
import platform
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fedgen
from fedgen.api.pretrain import make_bundle
from fedgen.config.baselines import BUILT_IN
from fedgen.config.codec import DEFAULT_ENCODER, CodecMethod
from fedgen.config.feddiff import DenoiserSettings
from fedgen.config.loading import given_values, load_settings
from fedgen.devices import choose_device, keep_freed_memory, seeded
from fedgen.diffusion.networks import make_network
from fedgen.encoders.features import features
from fedgen.encoders.model import Encoder
from fedgen.encoders.opening import open_encoder
from fedgen.encoders.runtime import precision_on
from fedgen.errors import FedgenError, is_out_of_memory
from fedgen.privacy import sgd
from fedgen.privacy.budget import Budget
from fedgen.privacy.clipping.gradients import Losses, clipped_sums
from fedgen.privacy.plan import Plan, Training
from fedgen.privacy.randomness import SecretStream
from fedgen.progress import Notice, silent

PAPER = Path(__file__).parents[1] / "strategies/feddiff-paper.yaml"
SHAPE, CLASSES = (1, 28, 28), 10
# The paper's sample rate, at one of ten sites with Fashion-MNIST.
PAPER_BATCH = 120
# Rounding in float32 stays well below this, and in TF32 does not.
MOST_ERROR = 1e-4
# Far below what a CPU reaches, so that only a fault fails them.
LEAST_ACCURACY = {"feddiff": 0.5, "feddiff, encoder": 0.5, "statistics": 0.5, "central": 0.5}
SHORT = {"denoiser.steps": 20, "sampling.steps": 10, "sampling.count": 2000, "classifier.epochs": 1}
QUICK = {"partition.clients": 1, "denoiser.steps": 2, "denoiser.sample_rate": 0.001, "sampling.steps": 1}
QUICK |= {"sampling.count": 40, "classifier.epochs": 1, "local.epochs": 0.05, "fedcvae.steps": 2}
QUICK |= {"dense.rounds": 1, "dense.steps": 1}

# What was found, and whether it passes.
Finding = tuple[str, bool]


def run(config: dict[str, Any], out: Path, least: float) -> Finding:
    notices: list[str] = []
    result = fedgen.run(
        config,
        out=out,
        progress=lambda event: notices.append(event.text) if isinstance(event, Notice) else None,
    )
    if any(client.status != "ok" for client in result.clients):
        return " ".join(notices), False
    accuracy = result.accuracy or 0
    score = result.pictures and result.pictures.accuracy
    return f"accuracy {accuracy:.1%}" + (f", picture score {score:.1%}" if score else "") + (
        f", least {least:.0%}" if least else ""
    ), accuracy >= least


def pretrain(device: torch.device, out: Path, steps: int, codec: dict[str, Any]) -> Finding:
    recipe = {f"pretrain.{network}_steps": steps for network in ("autoencoder", "denoiser", "extractor")}
    small = {"pretrain.channels": [8]} if steps == 1 else {}
    make_bundle(load_settings(recipe | small | codec | {"device": str(device)}), out, silent)
    return f"{steps} steps of each network", True


def losses_of(network: nn.Module, records: int, device: torch.device) -> Losses:
    with seeded(0):
        inputs = torch.randn(records, *SHAPE), torch.rand(records), torch.randint(CLASSES, (records,))
    return lambda batch: (network(*(one[batch].to(device) for one in inputs)) - 1).square().flatten(1).mean(1)


def clipping(settings: DenoiserSettings, records: int, device: torch.device) -> Finding:
    """With TF32 and bfloat16 allowed, which clipping must override."""
    with seeded(0):
        network = make_network(settings.kind, settings.channels, SHAPE, CLASSES, wide=True)
        for weight in network.parameters():  # A last layer at zero would hide the others' gradients.
            weight.detach().add_(torch.randn_like(weight), alpha=0.02)

    def total(where: torch.device) -> Tensor:
        moved = copy.deepcopy(network).to(where)
        with clipped_sums(moved, losses_of(moved, records, where), 1e-3) as batch_sum:
            return torch.cat([block.flatten() for block in batch_sum(torch.arange(records))]).cpu().double()

    expected = total(torch.device("cpu"))
    torch.set_float32_matmul_precision("medium")
    try:
        error = float((total(device) - expected).norm() / expected.norm())
    finally:
        torch.set_float32_matmul_precision("highest")
    return f"{error:.1e} from the CPU's, most {MOST_ERROR:.0e}", error <= MOST_ERROR


def encoding(encoder: Encoder, count: int, device: torch.device) -> Finding:
    images = np.random.default_rng(0).integers(0, 256, (count, 128, 128, 3), dtype=np.uint8)
    features(encoder, 255 - images[:8], device, silent)
    start = time.perf_counter()
    found = features(encoder, images, device, silent)
    speed = count / (time.perf_counter() - start)
    expected = features(encoder, images[:8], torch.device("cpu"), silent, precision=torch.float32)
    likeness = float(
        torch.cosine_similarity(*(torch.tensor(one[:8]).float() for one in (found, expected))).min()
    )
    return (
        f"{speed:.0f} images/s in {precision_on(device, encoder)}, cosine {likeness:.4f} to the CPU's",
        likeness > 0.98,
    )


def stepping(settings: DenoiserSettings, batch: int, steps: int, device: torch.device) -> Finding:
    """Whole steps of DP-SGD, with noise and Adam. The first warms up."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    network = make_network(settings.kind, settings.channels, SHAPE, CLASSES, wide=True).to(device)
    optimizer, times = torch.optim.Adam(network.parameters(), lr=1e-7), [time.perf_counter()]
    budget = Budget(Plan((), Training("", 1, 1 + steps, 1), (), 1, 1e-5), SecretStream())
    losses = losses_of(network, batch, device)
    for _ in sgd.noised_gradients(network, losses, batch, budget, clip_norm=1e-3, noised_count=batch):
        optimizer.step()
        if on_gpu:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter())
    weights, seconds = sum(one.numel() for one in network.parameters()), statistics.median(np.diff(times)[1:])
    memory = f", {torch.cuda.max_memory_allocated(device) / 2**30:.1f} GiB" if on_gpu else ""
    found = f"{weights / 1e6:.1f}M weights, batch {batch}: {1000 * seconds:.0f} ms a step{memory}"
    return found, all(one.isfinite().all() for one in network.parameters())


def widest(settings: DenoiserSettings, factors: tuple[int, ...], device: torch.device) -> Finding:
    """A batch is clipped in parts, so only the width decides what fits."""
    found, passed = "none fits", False
    for factor in factors:
        channels = tuple(factor * width for width in settings.channels)
        try:
            step, passed = stepping(settings.model_copy(update={"channels": channels}), 4, 1, device)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return f"{found}; ×{factor} does not fit", passed
        found = f"×{factor}, {step}"
        gc.collect()
    return f"{found}; none wider was tried", passed


def checks(device: torch.device, folder: Path, model: str, quick: bool) -> dict[str, Callable[[], Finding]]:
    unet = load_settings(PAPER).denoiser
    found: dict[str, Callable[[], Finding]] = {
        f"clipped sum, {settings.kind}": partial(clipping, settings, 2 if quick else 16, device)
        for settings in (DenoiserSettings(kind="mlp"), DenoiserSettings(kind="conv"), unet)
    }
    runs: dict[str, dict[str, Any]] = {name: {"strategy": name} for name in BUILT_IN}
    runs["feddiff, paper (short)"] = given_values(PAPER) | SHORT | {"data.source": "demo"}
    runs["feddiff, bundle (short)"] = SHORT | {
        "public.bundle": str(folder / "bundle"),
        "public.tune": "adapters",
        "prior.enabled": False,
    }
    try:
        encoder = open_encoder(CodecMethod(), model)
    except FedgenError as error:
        print(f"The encoder's rows are skipped. {error}")
    else:
        found["encoder"] = partial(encoding, encoder, 8 if quick else 4096, device)
        codec = {"codec.kind": "encoder", "codec.model": model} | ({"codec.resolution": 14} if quick else {})
        runs["feddiff, encoder"] = codec
        found["pretrain, decoder"] = partial(
            pretrain, device, folder / "decoder", 1 if quick else 3000, codec
        )
        for tune in ("moments", "adapters"):
            runs[f"feddiff, decoder, {tune}"] = codec | {
                "public.bundle": str(folder / "decoder"),
                "public.tune": tune,
            }
    found["pretrain (short)"] = partial(pretrain, device, folder / "bundle", 1 if quick else 100, {})
    for index, (name, config) in enumerate(runs.items()):
        config = config | (QUICK if quick else {}) | {"device": str(device)}
        found[name] = partial(
            run, config, folder / f"run-{index}", 0 if quick else LEAST_ACCURACY.get(name, 0)
        )
    found["paper's U-Net"] = partial(stepping, unet, *((2, 1) if quick else (PAPER_BATCH, 10)), device)
    # A CPU that runs out of memory may end the process without an error.
    found["its widest"] = partial(widest, unet, (1,) if quick or device.type == "cpu" else (8, 16), device)
    return found


def hardware(device: torch.device) -> str:
    host = f"torch {torch.__version__}, {torch.get_num_threads()} threads of {platform.machine()}"
    if device.type != "cuda":
        return f"No GPU; {host}"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}; {host}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--model", default=DEFAULT_ENCODER)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    try:
        device = choose_device(options.device)
    except FedgenError:
        parser.error(
            f"torch sees no {options.device} here; --device cpu --quick tries this script without it"
        )
    keep_freed_memory()
    print(hardware(device))
    failed, first = 0, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        every = checks(device, Path(folder), options.model, options.quick)
        listed = {name: check for name, check in every.items() if any(one in name for one in options.words)}
        # Features that an earlier run has cached would go unchecked.
        os.environ["FEDGEN_CACHE"] = str(Path(folder, "cache"))
        print(f"{'Check':26} {'Result':6} {'Seconds':>7}  Found")
        for name, check in listed.items():
            start = time.perf_counter()
            try:
                found, passed = check()
            except Exception as error:
                traceback.print_exc()
                found, passed = type(error).__name__, False
            failed += not passed
            seconds = time.perf_counter() - start
            print(f"{name:26} {'ok' if passed else 'FAILED':6} {seconds:7.1f}  {found}", flush=True)
            gc.collect()
    print(f"{failed} of {len(listed)} checks failed, in {time.perf_counter() - first:.0f} s.")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
