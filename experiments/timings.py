"""Time every command, and its twin in Python, on a small input and on one that is ten times as large.

    python experiments/timings.py [ROW ...] [--out runs/timings] [--again]

Each figure is of one new process, with its imports and an empty cache. The inputs are folders of the demo's
images as PNGs. The same command carries on after a stop, and `--again` measures the named rows anew.
"""

import argparse
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedgen import files
from fedgen.config.data import DataSettings
from fedgen.data import sources
from fedgen.data.images import to_picture
from fedgen.formatting import counted

SCALES = (1, 10)
AMOUNTS = {"images": 600, "samples": 1200, "sites": 10, "steps": 300, "cells": 1, "layers": 2}


@dataclass(frozen=True)
class Row:
    """The `command` and its `twin` each run in an empty folder. Of the `AMOUNTS`, one `grows` tenfold.

    They may read what the row that they `need` left in its folder, which is ../NAME. Python first runs with
    the words `before`, which is not timed. Nor is the command that runs `beside`.
    """

    command: str
    twin: str = ""
    grows: str = ""
    need: str = ""
    before: str = ""
    beside: str = ""


IMAGES = "../images"
RUN = "../run/out"
# Twice as many samples as images, as in the default run.
JOB = f"data.source={IMAGES} sampling.count={{samples}}"
FACTS = "data.classes=0,1,2,3,4,5,6,7,8,9 data.size=28 data.channels=1"
ONE_KIT = f"-m fedgen provision kits {FACTS} --host 127.0.0.1 --port {{port}} --sites a"
CLIENT = f"client kits/sites/a --data {IMAGES} --max-epsilon 10"
PRETRAINING = " ".join(f"pretrain.{part}_steps=10" for part in ("autoencoder", "denoiser", "extractor"))
CHECKPOINT = """-c "
import torch, transformers
config = transformers.ViTConfig(num_hidden_layers={layers}, hidden_size=384, intermediate_size=1536)
config.save_pretrained('model')
torch.save(transformers.ViTModel(config).state_dict(), 'model/pytorch_model.bin')
" """
ROSTER = f"""-c "
from fedgen.cli import app
for words in (
    'request a --name a',
    'request b --name b',
    'provision kits {FACTS} privacy.noise=shared --host localhost --port 8443 --sign a/a.csr,b/b.csr',
):
    app(words.split(), standalone_mode=False)
" """
SEND_SCORES = "send-scores kits/sites/a out/classifier.safetensors --data a.npz --max-epsilon 11"
SCORED = f"""-c "
from fedgen.cli import app
import numpy
from fedgen.config.data import DataSettings
from fedgen.data.sources import load
data = load(DataSettings(source='demo'), 0)
splits = (('train', data.train), ('test', data.test))
arrays = ((s + '_' + k, getattr(one, k)) for s, one in splits for k in ('images', 'labels'))
numpy.savez('a.npz', **dict(arrays))
for words in (
    'provision kits {FACTS} --host localhost --port 8443 --sites a',
    'client kits/sites/a --data a.npz --max-epsilon 10 --state state --release-to a',
    'aggregate a --out out',
):
    app(words.split(), standalone_mode=False)
" """
DP_SGD = "--steps {steps} --sample-rate 0.01"
SUITE = {
    "base": {"strategy": "statistics", "data.source": "../../1x/images", "partition.clients": 2},
    "cases": {"Statistics": {}},
}

ROWS = {
    "help": Row("--help"),
    "data": Row(f"data {IMAGES}", grows="images"),
    "dry-run": Row(f"run {JOB} --dry-run", grows="images"),
    "run": Row(
        f"run {JOB} --out out",
        "run({{'data.source': '../images', 'sampling.count': {samples}}}, out='out')",
        "images",
    ),
    "run-sites": Row("run partition.clients={sites} sampling.count=1200 --out out", grows="sites"),
    "status": Row("status ../run-sites/out", grows="sites", need="run-sites"),
    "aggregate": Row(f"aggregate {RUN} sampling.count={{samples}} --out out", grows="samples", need="run"),
    "sample": Row(
        f"sample {RUN} --count {{images}} --out out.npz", f"sample('{RUN}', {{images}})", "images", "run"
    ),
    "predict": Row(f"predict {RUN} {IMAGES} --out out.csv", f"predict('{RUN}', '{IMAGES}')", "images", "run"),
    "evaluate": Row(f"evaluate {RUN} {IMAGES}", f"evaluate('{RUN}', '{IMAGES}')", "images", "run"),
    "adapt": Row(
        f"adapt {RUN} --data {IMAGES} --out own.safetensors",
        f"adapt('{RUN}', '{IMAGES}', 'own.safetensors')",
        "images",
        "run",
    ),
    "plan": Row(f"plan {IMAGES} --epsilons 10 --sites 2 --site-size {{site_size}} --out out", grows="images"),
    "bench": Row(
        "bench ../suite.yaml --seeds {seeds} --workers 1 --out out",
        "bench('../suite.yaml', seeds=range({cells}), workers=1, out='out')",
        "cells",
    ),
    "pretrain": Row(f"pretrain {IMAGES} {PRETRAINING} --out out", grows="images"),
    "convert": Row("convert model/pytorch_model.bin out", grows="layers", before=CHECKPOINT),
    "flower": Row(f"flower {JOB} partition.clients=2 --out out", grows="images"),
    "provision": Row(f"provision kits {FACTS} --host localhost --port 8443 --sites {{names}}", grows="sites"),
    "request": Row("request kit --name a"),
    "send-scores": Row(f"{SEND_SCORES} --release-to scores --state state", before=SCORED),
    "pool-scores": Row("pool-scores ../send-scores/out ../send-scores/scores", need="send-scores"),
    "roster": Row("roster kits", before=ROSTER),
    "client": Row(f"{CLIENT} --release-to a.safetensors --state state", grows="images", before=ONE_KIT),
    "server": Row(
        "server kits/server sampling.count={samples} --out out",
        grows="images",
        before=ONE_KIT,
        beside=f"{CLIENT} --timeout 60",
    ),
    "privacy-show": Row("privacy show ../client/state", need="client"),
    "privacy-epsilon": Row(f"privacy epsilon --noise 1 {DP_SGD}", grows="steps"),
    "privacy-noise": Row(f"privacy noise --epsilon 10 {DP_SGD}", grows="steps"),
    "privacy-audit": Row("privacy audit"),
}


class Timing(NamedTuple):
    """`cpu` includes the processes that the timed one waited for. `peak` is its memory in GB."""

    wall: float
    cpu: float
    peak: float


def make_inputs(home: Path, scale: int) -> None:
    """The suite is written last, and so shows that all is there."""
    if not (home / "suite.yaml").exists():
        shutil.rmtree(home / "images", ignore_errors=True)
        demo = sources.load(DataSettings(), 0).train
        for index in range(AMOUNTS["images"] * scale):
            (folder := home / "images" / str(demo.labels[index])).mkdir(parents=True, exist_ok=True)
            to_picture(demo.images[index]).save(folder / f"{index}.png")
        files.write_json(home / "suite.yaml", SUITE)


def blanks(scale: int) -> dict[str, object]:
    """What a row's words leave open."""
    amounts = {name: amount * scale for name, amount in AMOUNTS.items()}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return amounts | {
        "site_size": amounts["images"] // 4,
        "names": ",".join(f"site-{number}" for number in range(amounts["sites"])),
        "seeds": ",".join(map(str, range(amounts["cells"]))),
        "port": port,
    }


def measure(row: Row, scale: int, folder: Path, is_twin: bool) -> Timing:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    filled = blanks(scale)
    environment = os.environ | {"FEDGEN_CACHE": str(folder / "cache"), "FEDGEN_STATE": str(folder / "home")}

    def start(words: str) -> subprocess.Popen[bytes]:
        python = [sys.executable, *shlex.split(words.format_map(filled))]
        with (folder / "log.txt").open("a") as log:
            return subprocess.Popen(python, cwd=folder, env=environment, stdout=log, stderr=log)

    def require_success(status: int) -> None:
        if status:
            sys.exit(f"A command failed; see {folder / 'log.txt'}.")

    if row.before:
        require_success(start(row.before).wait())
    began = time.perf_counter()
    timed = start(f'-c "import fedgen; fedgen.{row.twin}"' if is_twin else f"-m fedgen {row.command}")
    try:
        if row.beside:
            require_success(start(f"-m fedgen {row.beside}").wait())
        _, status, usage = os.wait4(timed.pid, 0)
    finally:
        timed.terminate()
    require_success(status)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return Timing(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak)


def timing(root: Path, name: str, scale: int, is_twin: bool = False) -> Timing:
    """The stored one, or else a new one."""
    row = ROWS[name]
    folder = root / f"{scale}x" / (f"{name}.twin" if is_twin else name)
    stored = folder / "timing.json"
    if not stored.exists():
        if row.need:
            timing(root, row.need, scale)
        files.write_json(stored, measure(row, scale, folder, is_twin)._asdict())
    return Timing(**json.loads(stored.read_text()))


def line(root: Path, name: str) -> str:
    row = ROWS[name]
    scales = SCALES if row.grows else SCALES[:1]
    commands = [timing(root, name, scale) for scale in scales]
    twins = [timing(root, name, scale, is_twin=True) for scale in scales if row.twin]
    cells = [name, counted(AMOUNTS[row.grows], row.grows.removesuffix("s")) if row.grows else ""]
    for timings in (commands, twins):
        cells += [f"{one.wall:.1f} / {one.cpu:.1f}" for one in timings] + [""] * (len(SCALES) - len(timings))
    return f"| {' | '.join(cells)} | {max(one.peak for one in commands):.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default all: {', '.join(ROWS)}")
    parser.add_argument("--out", type=Path, default="runs/timings")
    parser.add_argument("--again", action="store_true")
    options = parser.parse_args()
    names = options.rows or list(ROWS)
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose among {', '.join(ROWS)}")
    root = options.out.absolute()
    for stored in root.glob("*/*/timing.json") if options.again else ():
        if stored.parent.stem in names:
            stored.unlink()

    for scale in SCALES:
        make_inputs(root / f"{scale}x", scale)
    print("| Row | Small input | Command | 10× | Python | 10× | Peak GB |\n|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        print(line(root, name), flush=True)
    # On Linux a process's peak starts from its parent's, so torch is imported only now.
    from fedgen.benchmarks.run_cell import hardware

    print(f"\nWall / CPU seconds on {hardware('auto')}.")


if __name__ == "__main__":
    main()
