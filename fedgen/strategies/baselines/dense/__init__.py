"""DENSE (Zhang et al., NeurIPS 2022): the sites' classifiers, as an ensemble, teach the server's.

No data is at hand, so a generator makes images that the teachers recognise (`inversion`). From all that it
has made, the student learns the teachers' logits (`distil`). Unlike the paper's, the student starts from a
teacher: the few images that a CPU can make would not teach it the early layers.
"""

import math
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from fedgen.config.settings import Job
from fedgen.progress import Step
from fedgen.strategies.base import ServerWork
from fedgen.strategies.baselines.dense.inversion import divergence, invert
from fedgen.strategies.baselines.ensemble import LOCAL, ensemble_of

_USES_OF_AN_IMAGE = 6


def distil(work: ServerWork, student: nn.Module) -> None:
    """The last student is kept: there is no data to choose another by."""
    settings = work.settings.dense
    job = work.settings.job()
    device = work.device
    teachers = ensemble_of(work).to(device).requires_grad_(False)
    if settings.warm_start and work.settings.classifier_kind == job.network:
        student.load_state_dict(_without_batch_norm(teachers[0]).state_dict())
    optimizer = torch.optim.Adam(student.to(device).parameters(), fused=True)
    batches = invert(teachers, student, job, settings, device)
    made: list[tuple[Tensor, Tensor]] = []
    for done in range(settings.rounds):
        student.eval()
        made += islice(batches, settings.steps)
        rate = settings.student_rate * (1 + math.cos(math.pi * done / settings.rounds)) / 2
        optimizer.param_groups[0]["lr"] = rate
        images, taught = map(torch.cat, zip(*made, strict=True))
        student.train()
        for batch in torch.randint(len(images), (_USES_OF_AN_IMAGE * settings.steps, settings.batch_size)):
            optimizer.zero_grad()
            softened = (logits / settings.temperature for logits in (taught[batch], student(images[batch])))
            (divergence(*softened).mean() * settings.temperature**2).backward()
            optimizer.step()
        work.progress(Step("Distilling", done + 1, settings.rounds))


def _without_batch_norm(teacher: nn.Module) -> nn.Module:
    """The same function, in the student's layers."""
    layers: list[Any] = []
    for layer in teacher.children():
        layers.append(fuse_conv_bn_eval(layers.pop(), layer) if isinstance(layer, nn.BatchNorm2d) else layer)
    return nn.Sequential(*layers)


def _variant(job: Job) -> dict[str, str]:
    return {"teachers": "with BatchNorm" if LOCAL.has_batch_norm(job) else "without BatchNorm"}


STRATEGY = LOCAL.strategy(combine=distil, variant=_variant)
