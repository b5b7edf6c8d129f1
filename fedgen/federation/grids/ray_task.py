"""What a Ray worker does for one message."""

import ctypes
import gc
import os
import pickle
import sys
from contextlib import suppress

from flwr.app import Message

from fedgen.federation.grids.base import RUN_ID
from fedgen.federation.grids.flower_private import allow_messages
from fedgen.federation.grids.simulated import Failure, attempt
from fedgen.files import WriteError
from fedgen.garbage import collect_old_objects_rarely

Outcome = Message | Failure | WriteError | KeyboardInterrupt


def run_call(call: bytes, threads: int) -> Outcome:
    """Attempt a pickled (handler, message, context). An exception that is returned is the driver's to raise.

    The call comes as bytes because Ray would hand over arrays read-only, and so that the thread count is
    set before unpickling imports torch.
    """
    _limit_threads(threads)
    collect_old_objects_rarely()
    try:
        allow_messages(RUN_ID)
        return attempt(*pickle.loads(call))
    except (WriteError, KeyboardInterrupt) as error:
        return type(error)(*error.args)  # Without the traceback, whose frames hold the site's model.
    finally:
        _free_memory()


def _limit_threads(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def _free_memory() -> None:
    """Return the site's images and models to the system, since the worker lives on."""
    gc.collect()
    if not gc.get_freeze_count():
        # What survives the first call is imported code; scanning it again would outlast a tiny site.
        gc.freeze()
    with suppress(OSError, AttributeError):  # Only glibc has this, and only glibc needs it.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
