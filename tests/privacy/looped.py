"""The clipped sum of a batch, beside what a record-by-record autograd loop makes of it."""

import torch

from fedgen.privacy.clipping import gradients


def flat(blocks):
    return torch.cat([block.flatten() for block in blocks])


def clipped_and_looped(model, losses, records):
    """Both sums, flat. The bound is the median norm, so that some records are clipped and some are not."""
    parameters, rows = gradients.trainable(model), torch.arange(records)
    singles = torch.stack([flat(torch.autograd.grad(losses(row[None]).sum(), parameters)) for row in rows])
    norms = singles.norm(dim=1, keepdim=True)
    bound = float(norms.median())
    with gradients.clipped_sums(model, losses, bound) as batch_sum:
        return flat(batch_sum(rows)), (singles * (bound / norms).clamp(max=1)).sum(0)
