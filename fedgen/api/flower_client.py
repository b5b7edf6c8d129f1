"""The ClientApp that `flwr run` loads: fedgen's own, with its site found from Flower's context."""

from collections.abc import Callable
from functools import lru_cache

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedgen import files
from fedgen.api.bundles import add_own_copy, with_bundle
from fedgen.api.encoders import with_encoder, with_features
from fedgen.api.flower_config import NodeConfig, RunConfig
from fedgen.api.flower_log import log, logged
from fedgen.api.membership import own_settings
from fedgen.api.pool import read_pool
from fedgen.api.preparation import with_facts_of
from fedgen.api.sizes import require_people
from fedgen.config.data import DataSettings
from fedgen.data import sources
from fedgen.devices import choose_device
from fedgen.errors import FedgenError
from fedgen.federation import messages
from fedgen.federation.client_app import client_app
from fedgen.federation.grids.flower import name_message
from fedgen.federation.grids.flower_private import in_simulated_node
from fedgen.federation.policy import Refusal
from fedgen.federation.site import Site
from fedgen.federation.transport import Code
from fedgen.privacy.ledger import Ledger

# What the ledger records where a kit would give its federation's id.
_FEDERATION = "flower"

app = ClientApp()


@app.query()
def query(message: Message, context: Context) -> Message:
    """Loads the data too, so that a site that cannot work drops out before any other has spent."""
    return _guarded(message, lambda: name_message(find_site(context).name, message))


@app.train()
def train(message: Message, context: Context) -> Message:
    return _guarded(message, lambda: client_app(find_site)(message, context))


def _guarded(request: Message, answer: Callable[[], Message]) -> Message:
    """Flower would send the server an exception's text, which can quote records and file names."""
    try:
        return answer()
    except FedgenError as error:
        log.error("%s", error)
        return messages.code_message(error.code if isinstance(error, Refusal) else Code.FAILED, request)
    except Exception:
        log.exception("The site failed.")
        return messages.code_message(Code.FAILED, request)


def find_site(context: Context) -> Site:
    # A real SuperNode is often given a partition-id too, and must not lose its limits by that.
    return _simulated(context) if in_simulated_node() else _deployed(NodeConfig.read(context.node_config))


def _deployed(node: NodeConfig) -> Site:
    limits, (facts, encoder) = node.limits(), node.facts()
    settings = own_settings(facts, node.data, node.settings)
    choose_device(settings.device)
    add_own_copy(settings, None)
    require_people(facts, settings)
    ledger = Ledger(files.user_path(node.state) if node.state else files.state_folder())
    ledger.book()  # raises if the ledger is damaged
    data = sources.read_for_training(settings.data, logged())
    pool = read_pool(settings.public.pool, facts, data, logged())
    if encoder:
        data = with_features(data, encoder, settings.device, logged())
    return Site(node.name, data, ledger, settings.device, limits=limits, federation=_FEDERATION, pool=pool)


def _simulated(context: Context) -> Site:
    settings, encoder = with_encoder(RunConfig.read(context.run_config).simulated())
    data = _load(settings.data, settings.seed, encoder.resolution if encoder else None)
    shares = list(data.shares(settings.partition, settings.seed).items())
    if (nodes := context.node_config["num-partitions"]) != len(shares):
        raise FedgenError(
            f"The simulator has {nodes} nodes for {len(shares)} sites; "
            f"add --federation-config num-supernodes={len(shares)}."
        )
    name, share = shares[int(context.node_config["partition-id"])]
    pool = read_pool(
        settings.public.pool, with_bundle(with_facts_of(settings, data.train)).job(), data.train, logged()
    )
    own = data.train.subset(share)
    if encoder:
        own = with_features(own, encoder, settings.device, logged())
    return Site(name, own, device=settings.device, pool=pool)


@lru_cache(maxsize=1)
def _load(settings: DataSettings, seed: int, resolution: int | None) -> sources.Data:
    """One worker of the simulator stands for many nodes, and ends with the run."""
    return sources.load(settings, seed, resolution=resolution)
