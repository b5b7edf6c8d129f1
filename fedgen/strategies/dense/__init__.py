"""DENSE (Zhang et al., NeurIPS 2022): the sites' classifiers, as an ensemble, teach the server's.

No data is at hand, so each round a fresh generator makes a batch that the teachers recognise (`inversion`).
The batch joins a pool, and the student takes one pass over the pool (`distillation`).
"""

from fedgen.config.settings import Job
from fedgen.strategies.base import Strategy
from fedgen.strategies.dense.distillation import distil
from fedgen.strategies.ensemble import LOCAL


def _variant(job: Job) -> dict[str, str]:
    return {"teachers": "with BatchNorm" if LOCAL.has_batch_norm(job) else "without BatchNorm"}


STRATEGY = Strategy(
    plan=LOCAL.plan,
    site=LOCAL.site,
    shapes=LOCAL.shapes,
    workload=LOCAL.workload,
    combine=distil,
    variant=_variant,
)
