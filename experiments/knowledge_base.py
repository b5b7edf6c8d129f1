"""Time the building of a bundle's knowledge base, and the search in a large one.

python experiments/knowledge_base.py BUNDLE SOURCE
"""

import resource
import sys
import time
from pathlib import Path

import torch

from fedgen.config.data import DataSettings
from fedgen.data import sources
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.progress import silent
from fedgen.public import store
from fedgen.public.bundle import read_bundle
from fedgen.public.networks import KEY_SIZE
from fedgen.public.pretraining import knowledge_base
from fedgen.public.rapid import nearest

ENTRIES, QUERIES = 100_000, 1000


def main(folder: Path, source: str) -> None:
    keep_freed_memory()
    device = choose_device("auto")
    keys, queries = (
        torch.nn.functional.normalize(torch.randn(rows, KEY_SIZE)) for rows in (ENTRIES, QUERIES)
    )
    for count in (1, 8):
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        nearest(queries, keys, count)
        seconds, added = (
            time.perf_counter() - start,
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before,
        )
        print(f"{QUERIES:,} queries, {count} of {ENTRIES:,}: {seconds:.2f} s, {added / 1e3:.0f} MB added")

    bundle = read_bundle(folder / store.FILE)
    manifest, networks = bundle.manifest, bundle.networks(device)
    settings = DataSettings(source=source, size=manifest.size, channels=manifest.channels)
    data, _ = sources.read_unlabelled(settings, splits=["train"])
    start = time.perf_counter()
    knowledge_base(networks, data, networks.codec.encode(data.images), manifest.key_step, 0, silent)
    print(f"A base of {len(data):,} entries, from their pixels: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
