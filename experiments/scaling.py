"""How time and memory grow from the demo to ten times its images, and ten times its clients.

    python experiments/scaling.py

The larger set is the demo's images ten times over. The sites and the server are separate commands.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from fedgen.config.data import DataSettings
from fedgen.data import sources


def command(out: Path, *words: object) -> tuple[dict[str, float], float]:
    """The seconds by stage, and the peak memory in GB."""
    arguments = [sys.executable, "-m", "fedgen", *map(str, words), "--out", str(out)]
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(arguments)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads((out / "result.json").read_text())["stages"], peak / 1e9


def main(root: Path) -> None:
    demo = sources.load(DataSettings(), 0).train
    print("| Images | Clients | Sites | Server | Server's peak memory |\n|--:|--:|--:|--:|--:|")
    for times, clients in ((1, 10), (10, 10), (10, 100)):
        source, run = root / f"{times}.npz", root / f"{times}-{clients}"
        np.savez(source, images=np.concatenate([demo.images] * times), labels=np.tile(demo.labels, times))
        data = f"data.source={source}", "data.holdout=0", f"partition.clients={clients}"
        sites, _ = command(run, "run", *data, "sampling.count=100", "classifier.epochs=1")
        server, peak = command(run.with_suffix(".server"), "aggregate", run / "releases")
        seconds = f"{sites['sites']:.0f} s | {sum(server.values()):.0f} s"
        print(f"| {times * len(demo):,} | {clients} | {seconds} | {peak:.2f} GB |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
