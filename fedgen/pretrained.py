"""Finding a pretrained model: in a folder, or on the Hugging Face hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedgen.errors import FedgenError

_PINNED = {"facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056"}
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def unambiguous(name: str) -> str:
    """For storing: a relative folder must not pass for a hub name where the folder is absent."""
    return f"./{name}" if _HUB_NAME.fullmatch(name) and Path(name).is_dir() else name


def model_folder(name: str, role: str, patterns: Sequence[str]) -> Path:
    """`name` is a folder or `owner/model[@revision]`. Only files that match the `patterns` are fetched."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    model, _, revision = name.partition("@")
    # Anyone can publish a model under the name of a mistyped folder.
    is_path = not revision and path.parent.is_dir()
    if is_path or not _HUB_NAME.fullmatch(model):
        raise FedgenError(
            f"There is no {role} folder at {name}; give one, or a model on the hub as owner/model@revision."
        )
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    hidden = are_progress_bars_disabled()
    try:
        disable_progress_bars()
        return Path(
            snapshot_download(model, revision=revision or _PINNED.get(model), allow_patterns=list(patterns))
        )
    except GatedRepoError as error:
        raise FedgenError(
            f"The {role} {model} is gated; ask for access on its page at the hub, and then log in with "
            "`hf auth login`, or set HF_TOKEN."
        ) from error
    except Exception as error:
        raise FedgenError(
            f"Cannot fetch the {role} {name} ({first_sentence(error)}), and there is no such folder; "
            "check the name and the connection, or give a folder."
        ) from error
    finally:
        if not hidden:
            enable_progress_bars()


def first_sentence(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0].rstrip(".")[:200] or type(error).__name__
