"""Real processes on loopback: three sites beside a simulation of the same split, or a hundred small sites.

python experiments/deployment.py three
python experiments/deployment.py hundred
"""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fedgen.cli import app
from fedgen.config.loading import load_settings
from fedgen.data import sources
from fedgen.data.readers import npz


def command(*words: object) -> None:
    with Path(os.devnull).open("w") as sys.stdout:
        app(list(map(str, words)), standalone_mode=False)


def deploy(root: Path, words: list[str]) -> Path:
    settings = load_settings(None, words)
    data = sources.load(settings.data, settings.seed)
    shares = data.shares(settings.partition, settings.seed)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fedgen, kits, run = [sys.executable, "-m", "fedgen"], root / "kits", root / "deployed"
    address = ["--host", "127.0.0.1", "--port", str(port), "--sites", ",".join(shares)]
    subprocess.run([*fedgen, "provision", kits, *words, *address], check=True, stdout=subprocess.DEVNULL)

    # Sites are forked from one process that has imported fedgen, so that a hundred fit in memory.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fedgen.api.client"])
    sites = []
    for name, share in shares.items():
        npz.write_npz(root / f"{name}.npz", data.train.subset(share))
        own = ["--data", root / f"{name}.npz", "--state", root / name, "--max-epsilon", 10]
        sites.append(context.Process(target=command, args=("client", kits / "sites" / name, *own)))
    start = time.monotonic()
    server = subprocess.Popen([*fedgen, "server", kits / "server", "--out", run], stdout=subprocess.DEVNULL)
    os.environ["OMP_NUM_THREADS"] = "1"
    for site in sites:
        site.start()
    for site in sites:
        site.join()
    del os.environ["OMP_NUM_THREADS"]
    print(f"server exit {server.wait()}, site exits {sorted({site.exitcode for site in sites})}", end=", ")
    print(f"{time.monotonic() - start:.0f} s")
    return run


def show(run: Path) -> None:
    result = json.loads((run / "result.json").read_text())
    used = sum(client["status"] == "ok" for client in result["clients"])
    print(f"{run.name}: {used} releases, accuracy {result['accuracy']:.2%}", flush=True)


def main(root: Path, which: str) -> None:
    os.environ["FEDGEN_STATE"] = str(root / "state")
    words = ["data.source=demo"]
    if which == "hundred":
        show(deploy(root, [*words, "partition.clients=100", "partition.alpha=0.1", "denoiser.kind=none"]))
        return
    words.append("partition.clients=3")
    show(deploy(root, words))
    simulation = [sys.executable, "-m", "fedgen", "run", *words, "--out", str(root / "simulated")]
    subprocess.run(simulation, check=True, stdout=subprocess.DEVNULL)
    show(root / "simulated")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1])
