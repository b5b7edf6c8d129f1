"""The student learns the teachers' answers on a growing pool of generated images."""

import math

import torch
from torch import Tensor, nn

from fedgen.classifier.networks import Ensemble
from fedgen.progress import Step
from fedgen.strategies.base import ServerWork
from fedgen.strategies.dense.inversion import divergence, invert
from fedgen.strategies.ensemble import LOCAL, members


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
