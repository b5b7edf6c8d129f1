"""`fedgen client --fetch`: the classifier and its companions, made to read pixels as this site does."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from fedgen import files
from fedgen.api import out_files
from fedgen.api.deployed_site import own_settings
from fedgen.api.server import CLASSIFIER
from fedgen.classifier import storage
from fedgen.classifier.choice import Reading
from fedgen.config.data import DataSettings
from fedgen.errors import FedgenError
from fedgen.federation.kits import SiteKit
from fedgen.federation.transport import Connection
from fedgen.progress import Notice, Progress
from fedgen.runs.folder import Companions

_LARGEST_CLASSIFIER = 4 * 10**9
# ONNX has 32 bits for a weight that the classifier's file may hold in 16.
_LARGEST_ONNX_DATA = 2 * _LARGEST_CLASSIFIER
_READING = "reading.json"


def keep_reading(kit: SiteKit, overrides: Iterable[str]) -> DataSettings:
    """How a site that takes part reads its pixels. A writable kit keeps that for a later fetch."""
    data = own_settings(overrides).data
    with suppress(files.WriteError):
        files.write_json(kit.folder / _READING, Reading.of(data).model_dump())
    return data


def known_reading(kit: SiteKit, overrides: Iterable[str]) -> DataSettings | None:
    """For a fetch alone: as it is stated, or else as the site took part. None if neither is known."""
    data = own_settings(overrides).data
    path = kit.folder / _READING
    if data.model_fields_set & Reading.model_fields.keys():
        return data
    if not path.exists():
        return None
    kept = files.read_json(path, Reading, "delete it, and give your data.window or data.range")
    return DataSettings(**kept.model_dump())


def fetch_classifier(
    connection: Connection, path: Path, reading: DataSettings | None, progress: Progress
) -> None:
    if not connection.fetch(CLASSIFIER, path, _LARGEST_CLASSIFIER):
        progress(Notice("Waiting for the server to finish the classifier."))
        while not connection.fetch(CLASSIFIER, path, _LARGEST_CLASSIFIER):
            time.sleep(1)
    storage.read_card(path)
    if reading:
        storage.set_reading(path, reading)


def free_companions(classifier: Path, progress: Progress) -> dict[str, Path]:
    """By the server's name for each, where it may be saved."""
    free = {}
    names = Companions.of(Path(CLASSIFIER))
    for kind, name, path in zip(Companions._fields, names, Companions.of(classifier), strict=True):
        try:
            out_files.require_free(path, kind)
            free[name.name] = path
        except FedgenError as error:
            progress(Notice(f"Warning: {error}"))
    return free


def fetch_companions(
    connection: Connection, places: Mapping[str, Path], reading: DataSettings | None, progress: Progress
) -> list[Path]:
    """Those that the server has. The classifier is of use without them."""
    fetched = []
    try:
        for name, path in places.items():
            if path.suffix == ".onnx":
                fetched += _fetch_onnx(connection, name, path, reading)
            elif connection.fetch(name, path, _LARGEST_CLASSIFIER):
                fetched.append(path)
    except FedgenError as error:
        progress(Notice(f"Warning: not all of the classifier's companion files were fetched. {error}"))
    for path in (path for path in places.values() if path not in fetched and path.exists()):
        progress(
            Notice(f"Warning: {path} is left from an earlier fetch, and may not fit the new classifier.")
        )
    return fetched


def _fetch_onnx(connection: Connection, name: str, path: Path, reading: DataSettings | None) -> list[Path]:
    """The graph takes its place last, so it never lies there without its own data file."""
    graph, data = path.with_name(f".{path.name}{files.PARTIAL}"), storage.onnx_data(path)
    if not connection.fetch(name, graph, _LARGEST_CLASSIFIER):
        return []
    try:
        if reading:
            storage.set_onnx_reading(graph, reading)
        has_data = storage.rename_onnx_data(graph, data.name)
        storage.delete_onnx(path)
        offered = storage.onnx_data(Path(name)).name
        if has_data and not connection.fetch(offered, data, _LARGEST_ONNX_DATA):
            raise FedgenError(f"The server lacks {offered}; ask the coordinator to restore it.")
        files.move(graph, path)
    finally:
        graph.unlink(missing_ok=True)
    return [path, data] if has_data else [path]
