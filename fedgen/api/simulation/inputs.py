"""A simulation's folder, and the record of the images and classifier that it was started with."""

import hashlib
import json
from itertools import count
from pathlib import Path
from typing import Any

from fedgen import files
from fedgen.api.simulation.preparing import Simulation, refuse_objects_in
from fedgen.config.baselines import IN_MEMORY
from fedgen.config.loading import Config, changed, flat, load_settings
from fedgen.errors import FedgenError
from fedgen.runs.changes import changed_keys, identity, keys_of_the_job
from fedgen.runs.folder import RunFolder, is_run, read_run, runs_of_earlier_formats


def as_begun(config: Config, path: Path) -> Config:
    """A run that is in `path` already goes on reading its data as it began to."""
    if not is_run(path):
        return config
    refuse_objects_in(config)
    return read_run(path).carrying_on(load_settings(config))


def default_folder(simulation: Simulation, config: Config) -> Path:
    """Named after the settings, and numbered where those have met other images before."""

    def is_the_same(earlier: RunFolder) -> bool:
        # Nothing tells whether a Strategy is the one that it was.
        return simulation.settings.strategy != IN_MEMORY and has_same_inputs(earlier, simulation)

    # A decoder that the sites are not told of is given to the run that they have answered already.
    settings = simulation.settings
    settings = changed(
        settings, {f"public.{key}": value for key, value in flat(settings.job().public).items()}
    )
    strategy = settings.strategy.replace(":", "_")
    asked = changed(settings, {"codec.layers": load_settings(config).codec.layers})
    for run in runs_of_earlier_formats(Path("runs").glob(f"{strategy}-{'[0-9a-f]' * 8}*")):
        if identity(run.carrying_on(asked)) == identity(run.settings) and is_the_same(run):
            return run.path
    name = f"{strategy}-{_digest(identity(settings))[:8]}"
    paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(one for one in paths if not is_run(one) or is_the_same(read_run(one)))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def lasting_secret(folder: RunFolder, simulation: Simulation) -> bytes:
    """Of the sites' keys. Masks cancel only if a run that carries on has those that it began with."""
    path = folder.private / "sites" / ".secret"
    if path.exists():
        return path.read_bytes()
    if folder.state.rosters:
        raise FedgenError(
            f"The simulated sites' keys were in {path}, and {folder.path} cannot be finished without them; "
            "set FEDGEN_STATE as it was, or give --out a new folder."
        )
    if simulation.settings.privacy.is_shared:
        files.write_bytes(path, simulation.secret, owner_only=True)
    return simulation.secret


def _fingerprints(simulation: Simulation) -> dict[str, Any]:
    """`inputs` covers all, `dealt` what the sites hold, and `classifier` the user's own."""
    inputs = simulation.inputs
    dealt = _digest([inputs[key] for key in ("pool", "train", "sites")])
    return {
        "format": 1,
        "inputs": _digest(inputs),
        "dealt": dealt,
        "classifier": _digest(inputs["classifier"]),
    }


def _recorded(folder: RunFolder, simulation: Simulation) -> dict[str, Any]:
    record = folder.private / "inputs.json"
    return json.loads(record.read_bytes()) if record.exists() else _fingerprints(simulation)


def has_same_inputs(folder: RunFolder, simulation: Simulation) -> bool:
    return _recorded(folder, simulation)["inputs"] == _fingerprints(simulation)["inputs"]


def refuse_other_images(folder: RunFolder, simulation: Simulation) -> None:
    """Changed settings have a message of their own. An older record has only the fingerprint of all."""
    settings = folder.carrying_on(simulation.settings)
    if has_same_inputs(folder, simulation) or keys_of_the_job(folder.settings, settings, True):
        return
    dealt = _recorded(folder, simulation).get("dealt")
    is_explained = dealt is None and folder.state.sites and changed_keys(folder.settings, settings)
    if dealt != _fingerprints(simulation)["dealt"] and not is_explained:
        raise FedgenError(
            f"The training images, or their partition, have changed since {folder.path} was started; "
            "give --out a new folder, which is a new job that every site would pay for again."
        )


def take_inputs(folder: RunFolder, simulation: Simulation) -> None:
    """Other test images are scored anew, and another classifier is trained anew."""
    now = _fingerprints(simulation)
    evaluation = simulation.data.evaluation
    if not has_same_inputs(folder, simulation):
        folder.drop_result(samples=_recorded(folder, simulation).get("classifier") != now["classifier"])
    folder.update(
        evaluation=evaluation, holds_out=folder.state.holds_out or folder.state.evaluation == "held_out"
    )
    files.write_json(folder.private / "inputs.json", now, owner_only=True)
    folder.keep_trained_marks(simulation.data.train.marks)
