"""The ClientApp that `flwr run` loads.

A SuperNode starts a new process for each message. So a site reads and checks its images once, for a run's
first query, and keeps a snapshot of them beside its ledger until it has answered the run's last round.
"""

import hashlib
import shutil
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from pydantic import TypeAdapter

from fedgen.api.deployed_site import OwnData, open_deployed_site, read_own_data
from fedgen.api.flower.config import NodeConfig, RunConfig, log, logged
from fedgen.api.simulation.preparing import Simulation, prepare
from fedgen.api.site_data import SiteData
from fedgen.config.loading import changed, load_settings
from fedgen.data.images import EncoderFeatures, ImageSet
from fedgen.data.readers.npz import read_spooled, write_arrays
from fedgen.devices import worker_device
from fedgen.errors import FedgenError
from fedgen.federation import messages
from fedgen.federation.client_app import handle
from fedgen.federation.grids.flower_private import in_simulated_node
from fedgen.federation.policy import Refusal
from fedgen.federation.site import Site
from fedgen.federation.stops import Findings
from fedgen.federation.transport import Code

# What the ledger records where a kit would give its federation's id.
_FEDERATION = "flower"
_FINDINGS: TypeAdapter[Any] = TypeAdapter(Findings)


def _guarded(request: Message, context: Context, answer: Callable[[Message, Context], Message]) -> Message:
    """Flower would send the server an exception's text, which can quote records and file names."""
    try:
        return answer(request, context)
    except FedgenError as error:
        log.error("%s", error)
        return messages.code_message(error.code if isinstance(error, Refusal) else Code.FAILED, request)
    except Exception:
        log.exception("The site failed.")
        return messages.code_message(Code.FAILED, request)


app = ClientApp(mods=[_guarded])


@app.query()
def query(message: Message, context: Context) -> Message:
    """Opens the site too, so that one that cannot work drops out before any other has spent."""
    # A real SuperNode is often given a partition-id too, and must not lose its limits by that.
    if in_simulated_node():
        return messages.reply(message, site=_simulated(context).name)
    node = NodeConfig.read(context.node_config)
    snapshot = _snapshot_path(node, context)
    shutil.rmtree(snapshot.parent, ignore_errors=True)
    site = _deployed(node, snapshot)
    # A run that is resumed after this site's answer sends nothing more, so nothing would delete a snapshot.
    if not site.has_released:
        node.ledger().make_folder(snapshot.parent)
        _save(snapshot, site)
    return messages.reply(message, site=node.name)


@app.train()
def train(message: Message, context: Context) -> Message:
    if in_simulated_node():
        return handle(_simulated(context), message, context)
    node = NodeConfig.read(context.node_config)
    request = messages.read_job(message)
    is_last = True
    snapshot = _snapshot_path(node, context)
    try:
        site = _deployed(node, snapshot)
        reply = handle(site, message, context)
        is_last = request.round == site.read_job(request.job).rounds
        return reply
    finally:
        if is_last:
            snapshot.unlink(missing_ok=True)


def _deployed(node: NodeConfig, snapshot: Path) -> Site:
    progress = logged()

    def read() -> OwnData:
        if snapshot.exists():
            return _load(snapshot)
        return read_own_data(node.job(), node.data, node.settings, progress)

    agreed = load_settings(node.config).privacy
    return open_deployed_site(
        node.name, _FEDERATION, agreed, read, node.ledger(), node, progress, start_over=node.start_over
    )


def _simulated(context: Context) -> Site:
    simulation = _simulation(RunConfig.read(context.run_config))
    if (nodes := context.node_config["num-partitions"]) != len(names := list(simulation.shares)):
        raise FedgenError(
            f"The simulator has {nodes} nodes for {len(names)} sites; "
            f"add --federation-config num-supernodes={len(names)}."
        )
    return simulation.site(names[int(context.node_config["partition-id"])], logged())


@lru_cache(maxsize=1)
def _simulation(config: RunConfig) -> Simulation:
    """One worker of the simulator stands for many nodes, and ends with the run."""
    settings = config.simulated()
    return prepare(changed(settings, {"device": worker_device(settings.device)}))


def _snapshot_path(node: NodeConfig, context: Context) -> Path:
    key = hashlib.sha256(f"{context.run_id} {node.model_dump_json()}".encode()).hexdigest()[:32]
    return node.ledger().folder / "snapshots" / node.name / f"{key}.npz"


def _save(path: Path, site: Site) -> None:
    data = site.data
    arrays: dict[str, Any] = {"images": data.images, "labels": data.labels, "classes": data.classes}
    arrays |= {
        "device": site.device,
        "unfiltered": site.fingerprint,
        "findings": _FINDINGS.dump_json(site.findings),
    }
    arrays |= {} if data.people is None else {"people": data.people}
    arrays |= vars(data.features) if data.features else {}
    arrays |= {"pool": site.pool.images, "pool_labels": site.pool.labels} if site.pool else {}
    write_arrays(path, arrays, "real")


def _load(path: Path) -> OwnData:
    with np.load(path) as stored:
        classes = tuple(stored["classes"].tolist())
        features = EncoderFeatures(stored["values"], str(stored["encoding"])) if "values" in stored else None
        pixels = read_spooled(path, "images")
        images = ImageSet(pixels, stored["labels"], classes, None, stored.get("people"), features)
        pool = (
            ImageSet(read_spooled(path, "pool"), stored["pool_labels"], classes) if "pool" in stored else None
        )
        data = SiteData(images, pool, str(stored["device"]))
        return OwnData(data, _FINDINGS.validate_json(stored["findings"].item()), (str(stored["unfiltered"]),))
