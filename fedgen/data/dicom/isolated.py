"""GDCM in a process of its own, because it answers some damaged frames by aborting."""

import pickle
import subprocess
import sys
from contextlib import suppress
from typing import IO, Any, cast

from numpy.typing import NDArray

from fedgen.data.faults import Unreadable
from fedgen.errors import FedgenError

# Answers go to a copy of the standard output, so that nothing that GDCM prints can mix with them.
_PROGRAM = """
import os, pickle, sys
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
sys.modules["dl"] = None
import gdcm
from pydicom.pixels import get_decoder
answer = True
while True:
    pickle.dump(answer, answers)
    answers.flush()
    syntax, frame, options = pickle.load(sys.stdin.buffer)
    try:
        answer = get_decoder(syntax).as_array(frame, index=0, decoding_plugin="gdcm", **options)[0]
    except Exception:
        answer = None
"""


class Worker:
    """Starts with the first frame, and again after a frame that ended it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def decode(self, syntax: str, frame: bytes, options: dict[str, Any]) -> NDArray[Any]:
        if (stored := self._ask(self._process or self._start(), (syntax, frame, options))) is None:
            raise Unreadable("is cut off or damaged")
        return stored

    def close(self) -> None:
        if self._process:
            with suppress(OSError), self._process as process:
                process.kill()
        self._process = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        if not self._ask(process, sys.path):
            raise FedgenError("GDCM, which decodes lossless JPEG, does not start; reinstall python-gdcm.")
        return process

    def _ask(self, process: subprocess.Popen[bytes], question: object) -> Any:
        questions, answers = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        try:
            pickle.dump(question, questions)
            questions.flush()
            return pickle.load(answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            return None
