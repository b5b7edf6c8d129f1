"""Finding a pretrained model: in a folder, or on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from fedgen.errors import FedgenError


def model_folder(name: str, role: str, patterns: Sequence[str]) -> Path:
    """Of a model on the hub, only the files that match the `patterns` are fetched."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    if name.startswith((".", "~")) or path.is_absolute() or name.count("/") != 1:
        raise FedgenError(f"There is no {role} folder at {name}; give one, or a hub name as owner/model.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    hidden = are_progress_bars_disabled()
    try:
        disable_progress_bars()
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:
        raise FedgenError(
            f"Cannot fetch the {role} {name} ({first_sentence(error)}); check the name, or give a folder."
        ) from error
    finally:
        if not hidden:
            enable_progress_bars()


def first_sentence(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0].rstrip(".")[:200] or type(error).__name__
