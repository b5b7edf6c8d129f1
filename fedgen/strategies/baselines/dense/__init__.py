"""DENSE (Zhang et al., NeurIPS 2022): the sites' classifiers, as an ensemble, teach the server's.

No data is at hand, so each round a fresh generator makes a batch that the teachers recognise (`inversion`).
The batch joins a pool, and the student takes one pass over the pool (`distil`).
"""

import math

import torch
from torch import Tensor, nn

from fedgen.classifier.networks import Ensemble
from fedgen.config.settings import Job
from fedgen.progress import Step
from fedgen.strategies.base import ServerWork
from fedgen.strategies.baselines.dense.inversion import divergence, invert
from fedgen.strategies.baselines.ensemble import LOCAL, members


def distil(work: ServerWork, student: nn.Module) -> None:
    """The last student is kept: there is no data to choose another by."""
    settings, job, device = work.settings.dense, work.settings.job(), work.device
    teachers = Ensemble(map(LOCAL.load, members(work))).to(device).requires_grad_(False)
    optimizer = torch.optim.Adam(student.to(device).parameters(), fused=True)
    pool: list[Tensor] = []
    answers: list[Tensor] = []
    for done in range(settings.rounds):
        pool.append(invert(teachers, student.eval(), job, settings, device))
        answers.append(teachers(pool[-1]).nan_to_num(0, 0, 0) / settings.temperature)
        rate = settings.student_rate * (1 + math.cos(math.pi * done / settings.rounds)) / 2
        optimizer.param_groups[0]["lr"] = rate
        images, taught = torch.cat(pool), torch.cat(answers)
        student.train()
        for batch in torch.randperm(len(images)).split(settings.batch_size):
            optimizer.zero_grad()
            answered = student(images[batch]) / settings.temperature
            (divergence(taught[batch], answered).mean() * settings.temperature**2).backward()
            optimizer.step()
        work.progress(Step("Distilling", done + 1, settings.rounds))


def _variant(job: Job) -> dict[str, str]:
    return {"teachers": "with BatchNorm" if LOCAL.has_batch_norm(job) else "without BatchNorm"}


STRATEGY = LOCAL.strategy(combine=distil, variant=_variant)
