"""A private Ray's folder. It can hold clients' images, so what a killed run left is deleted by the next.

A run locks a file in its folder, and the system lets go of that lock however the run ends.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from fedgen.files import writing

# Ray keeps Unix sockets about 88 characters below this folder, and their paths end at 103 on macOS.
MAX_TEMP_PATH = 15
_PREFIX = "fedgen-ray-"
_LOCK = "lock"
# Made once the lock is held. Without it, a free lock may belong to a run that is about to take it.
_CLAIMED = "claimed"


@contextmanager
def private_folder() -> Iterator[Path]:
    """Ray's home, logs, sockets and spilled objects, readable by this user only."""
    remove_abandoned_folders()
    parent = _parent()
    with ExitStack() as stack:
        with writing(parent):
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            stack.callback(_remove, folder)
            stack.enter_context(FileLock(folder / _LOCK))
            (folder / _CLAIMED).touch()
        yield folder


def remove_abandoned_folders() -> None:
    """Delete this user's folders whose runs have ended."""
    for claimed in _parent().glob(f"{_PREFIX}*/{_CLAIMED}"):
        folder = claimed.parent
        with suppress(OSError):  # A lock that is held raises one too.
            if _is_own(folder):
                with FileLock(folder / _LOCK, timeout=0):
                    pass  # Windows cannot delete a lock that is held.
                _remove(folder)


def _parent() -> Path:
    parent = tempfile.gettempdir()
    return Path("/tmp" if len(parent) > MAX_TEMP_PATH and os.name == "posix" else parent)


def _is_own(folder: Path) -> bool:
    """Windows has no user ids, and gives each user a temporary folder."""
    return not folder.is_symlink() and (os.name != "posix" or folder.lstat().st_uid == os.getuid())


def _remove(folder: Path) -> None:
    """Ray's data, which is in subfolders, goes before the claim, so that an interrupted removal is redone."""
    with suppress(OSError):
        for entry in list(folder.iterdir()):
            shutil.rmtree(entry, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
