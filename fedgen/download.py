"""Downloading a file of known checksum, with patience for a busy server."""

from importlib.metadata import version
from pathlib import Path

import pooch
import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from fedgen.progress import Progress, Step

TIMEOUT_SECONDS = 30.0
_BUSY = (429, *range(500, 600))
RETRY = Retry(
    4,
    connect=0,
    read=False,
    status_forcelist=_BUSY,
    backoff_factor=2,
    retry_after_max=60,
    other=0,
    raise_on_status=False,
)


def download(url: str, checksum: str, path: Path, progress: Progress) -> None:
    """The file appears only whole and verified. Raises OSError or ValueError."""

    def stream(url: str, partial: str, _: object) -> None:  # pooch's own downloader takes no session
        with requests.Session() as session, Path(partial).open("wb") as file:
            session.headers["User-Agent"] = f"fedgen/{version('fedgen')}"
            for scheme in ("http://", "https://"):
                session.mount(scheme, HTTPAdapter(max_retries=RETRY))
            with session.get(url, stream=True, timeout=TIMEOUT_SECONDS) as reply:
                reply.raise_for_status()
                total = int(reply.headers.get("Content-Length", 0)) or None
                for chunk in reply.iter_content(2**18):
                    file.write(chunk)
                    progress(Step(f"Downloading {path.name}", min(file.tell(), total or file.tell()), total))

    pooch.get_logger().setLevel("WARNING")
    pooch.retrieve(url, checksum, path.name, path.parent, downloader=stream)
