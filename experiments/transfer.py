"""How long a large file takes between a site and the server, and how much memory each process adds.

    python experiments/transfer.py [MEGABYTES]

The two ends are separate processes, which speak over loopback with mutual TLS. The site uploads the file
and then fetches it back. Memory is counted from after the imports.
"""

import filecmp
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from loading import peak_megabytes

from fedgen.config.loading import load_settings
from fedgen.federation.kits import provision, read_server_kit, read_site_kit, with_facts
from fedgen.federation.transport import Connection, Hub, Outcome, Task

REPEATS = 3
PATIENCE = 600


def serve(root: Path, size: int) -> float:
    before = peak_megabytes()
    with Hub(read_server_kit(root / "server"), root / "uploads", max_upload=size) as hub:
        hub.tasks.post("a", Task("job", b""))
        (answer,) = hub.tasks.take(PATIENCE)
        hub.downloads.offer("copy", answer.content)
        hub.tasks.post("a", Outcome.STORED)
        deadline = time.monotonic() + PATIENCE
        while (hub.downloads.last_served < 0 or hub.downloads.wanted()) and time.monotonic() < deadline:
            time.sleep(0.05)
    answer.content.unlink()
    return peak_megabytes() - before


def take_part(root: Path, size: int) -> tuple[float, float, float]:
    """The seconds of the upload and of the download, then the megabytes added."""
    before = peak_megabytes()
    with Connection(read_site_kit(root / "sites" / "a"), patience=PATIENCE) as site:
        while not site.poll():
            continue
        start = time.perf_counter()
        site.upload("job", root / "file")
        up = time.perf_counter() - start
        while not site.poll():
            continue
        start = time.perf_counter()
        site.fetch("copy", root / "copy", size)
        return up, time.perf_counter() - start, peak_megabytes() - before


def main(root: Path, megabytes: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    provision(root, with_facts(load_settings({"data.source": "demo"})), ["localhost"], port, ["a"])
    with (root / "file").open("wb") as file:
        file.writelines(os.urandom(10**6) for _ in range(megabytes))
    print("| Upload | Download | Site's peak memory added | Server's peak memory added |\n|---|---|---|---|")
    for _ in range(REPEATS):
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            server, site = (pool.submit(end, root, megabytes * 10**6) for end in (serve, take_part))
            (up, down, at_site), at_server = site.result(), server.result()
        if not filecmp.cmp(root / "file", root / "copy", shallow=False):
            raise SystemExit("The file came back changed.")
        (root / "copy").unlink()
        print(f"| {up:.1f} s | {down:.1f} s | {at_site:.0f} MB | {at_server:.0f} MB |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 500)
