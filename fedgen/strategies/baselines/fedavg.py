"""FedAvg (McMahan et al., arXiv 1602.05629): sites take steps of SGD, and Flower's `FedAvg` averages them.

All rounds share one budget. A site's counts are released in the first, and handed back to it thereafter.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from flwr.app import ArrayRecord, Message, MessageType, Metadata, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from torch import Tensor

from fedgen.config.settings import Job
from fedgen.privacy.checkpoint import prefixed
from fedgen.strategies.base import ServerWork, Strategy, feature_codec
from fedgen.strategies.baselines.local import Local, Recipe, balance_logits
from fedgen.strategies.weighting import site_weights

_ON_ENCODER = Recipe(10, 1.5, sample_rate=0.1), Recipe(10, 0.1)
_ONCE = Local(private=Recipe(2, 2.0), plain=Recipe(3, 0.1), on_encoder=_ON_ENCODER, adam=False)


def _local(job: Job) -> Local:
    if job.rounds == 1:
        return _ONCE
    # The fewer steps a site takes by itself, the larger they can be.
    return Local(
        private=Recipe(5, min(8.0, 2 * job.rounds**0.3)),
        plain=Recipe(5, 0.2),
        on_encoder=_ON_ENCODER,
        adam=False,
    )


def _average(work: ServerWork) -> dict[str, Tensor]:
    replies = []
    for node, (release, weight) in enumerate(zip(work.releases, site_weights(work), strict=True)):
        arrays = ArrayRecord(release.tensors("model."))
        size = MetricRecord({"num-examples": float(weight)})
        header = Metadata(0, "", node, 0, "", "", created_at=0, ttl=0, message_type=MessageType.TRAIN)
        content = RecordDict({"arrays": arrays, "metrics": size})
        replies.append(Message(content=content, metadata=header))  # type: ignore[call-overload]
    with _quiet_flower():
        averaged, _ = FedAvg(fraction_evaluate=0).aggregate_train(work.releases[0].metadata.round, replies)
    return {name: torch.from_numpy(array.numpy()) for name, array in (averaged or {}).items()}


@contextmanager
def _quiet_flower() -> Iterator[None]:
    log = logging.getLogger("flwr")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _next_start(work: ServerWork) -> dict[str, Tensor]:
    counts = {release.metadata.site: release.tensor("counts") for release in work.releases}
    return prefixed("model.", _average(work)) | prefixed("counts.", counts)


def _finish(work: ServerWork, model: torch.nn.Module) -> None:
    model.load_state_dict(_average(work))
    balance_logits(work, model)


STRATEGY = Strategy(
    plan=lambda job: _local(job).plan(job),
    site=lambda work: _local(work.job).site(work),
    shapes=_ONCE.shapes,
    workload=lambda job: _local(job).workload(job),
    merge=_next_start,
    combine=_finish,
    card=lambda work: {"network": work.settings.job().network},
    codec=feature_codec,
    defaults=lambda job: _local(job).defaults(job),
    variant=lambda job: {"rounds": str(job.rounds)},
)
