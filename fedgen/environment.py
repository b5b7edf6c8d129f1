"""Defaults for the libraries under fedgen, which read them when they are loaded. The user's own win."""

import os

# A waiting OpenMP thread spins for milliseconds by default, and takes a core from the thread that it awaits
# whenever another process is busy. A short spin is as fast on an idle machine. The first is for GNU's
# runtime, and the second for Intel's and LLVM's.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "0"}


def set_library_defaults() -> None:
    if not os.environ.keys() & {"OMP_WAIT_POLICY", "KMP_LIBRARY", *_SHORT_SPIN}:
        os.environ.update(_SHORT_SPIN)
    # gRPC's core would print every failed handshake, and text that the other end chose.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
