"""Clipped sums against a record-by-record autograd loop."""

import pytest
import torch
from diffusers.models.attention_processor import Attention
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedgen.devices import seeded
from fedgen.errors import PrivacyError
from fedgen.privacy.clipping import gradients, microbatches
from fedgen.privacy.randomness import SecretStream
from tests.privacy.looped import flat

small = st.integers(1, 3)
pairs = st.tuples(small, small)
widths = st.sampled_from([1, 2, 8, 12])
batches = {"records": st.integers(0, 5), "views": small}


def compare(build, draw, records, views, divide=None):
    with seeded(0):
        model = build()
        for parameter in model.parameters():
            parameter.data.normal_(0, 0.3)
        inputs = draw(max(records, 1), views)
    parameters = gradients.trainable(model)

    def losses(batch):
        outputs = model(inputs[batch].flatten(0, 1)).reshape(len(batch), -1)
        return (outputs - torch.arange(outputs.shape[1]).sin()).square().mean(1)

    singles = [
        flat(torch.autograd.grad(losses(torch.tensor([index])).sum(), parameters, materialize_grads=True))
        for index in range(max(records, 1))
    ]
    bound = float(torch.stack(singles).norm(dim=1).median()) + 1e-3
    expected = sum((one * min(1, bound / one.norm()) for one in singles[:records]), 0 * singles[0])
    with gradients.clipped_sums(model, losses, bound, views, divide=divide) as batch_sum:
        found = batch_sum(torch.arange(records))
    assert [block.shape for block in found] == [parameter.shape for parameter in parameters]
    assert (flat(found) - expected).norm() <= 1e-5 * max(expected.norm(), bound)


@given(widths, widths, pairs, pairs, pairs, st.integers(0, 2), st.integers(7, 9), st.booleans(), st.data())
def test_convolutions(channels, outputs, kernel, stride, dilation, padding, side, last, data):
    def build():
        layer = nn.Conv2d(channels, 4 * outputs, kernel, stride, padding, dilation, bias=last)
        model = nn.Sequential(layer, nn.ReLU(inplace=True), nn.Conv2d(4 * outputs, 2, 1))
        return model.to(memory_format=torch.channels_last) if last else model

    compare(build, lambda *rows: torch.randn(*rows, channels, side, 8), *map(data.draw, batches.values()))


@given(pairs, pairs, st.integers(1, 2), pairs, st.data())
def test_wide_convolutions_on_small_maps(kernel, stride, dilation, size, data):
    def build():
        return nn.Conv2d(48, 64, kernel, stride, padding=2, dilation=dilation)

    compare(build, lambda *rows: torch.randn(*rows, 48, *size), *map(data.draw, batches.values()))


@pytest.mark.parametrize("views", [1, 2])
def test_diffusers_attention(views):
    compare(
        lambda: Attention(16, heads=2, dim_head=8, norm_num_groups=4, residual_connection=True, bias=True),
        lambda *rows: torch.randn(*rows, 16, 3, 3),
        4,
        views,
    )


@given(positions=st.lists(small, max_size=2), width=widths, affine=st.booleans(), **batches)
def test_linear_layers_and_layer_norm(positions, width, affine, records, views):
    def build():
        first = [nn.Linear(5, 8 * width, bias=affine), nn.ReLU(inplace=True)]
        return nn.Sequential(*first, nn.LayerNorm(8 * width, bias=affine), nn.Linear(8 * width, 3))

    compare(build, lambda *rows: torch.randn(*rows, *positions, 5), records, views)


@given(positions=st.integers(1, 8), **batches)
def test_the_copies_that_fill_empty_positions_add_nothing(positions, records, views):
    def divide(batch):
        return microbatches.fixed_size_parts(batch, positions, SecretStream.guessable(0, ""))

    compare(lambda: nn.Conv2d(2, 8, 3), lambda *rows: torch.randn(*rows, 2, 4, 4), records, views, divide)


@given(groups=st.sampled_from([1, 2]), rest=st.lists(small, max_size=2), **batches)
def test_group_norm(groups, rest, records, views):
    compare(lambda: nn.GroupNorm(groups, 8), lambda *rows: torch.randn(*rows, 8, *rest), records, views)


@given(tokens=st.lists(small, max_size=2), width=widths, padding=st.sampled_from([None, 1]), **batches)
def test_embeddings_with_a_tied_head(tokens, width, padding, records, views):
    def build():
        model = nn.Sequential(nn.Embedding(4, width, padding), nn.Tanh(), nn.Linear(width, 4))
        if width > 2:
            model[2].weight = model[0].weight
        return model

    compare(build, lambda *rows: torch.randint(4, (*rows, *tokens)), records, views)


class Irregular(nn.Module):
    """One layer twice, one frozen, one never called and one whose output is not used."""

    def __init__(self):
        super().__init__()
        self.twice, self.frozen, self.idle, self.ignored = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(4))
        self.frozen.weight.requires_grad_(False)

    def forward(self, inputs):
        self.ignored(inputs)
        return self.twice(self.frozen(self.twice(inputs).tanh()))


@given(side=st.sampled_from([2, 6]), **batches)
def test_shared_frozen_and_unused_layers(side, records, views):
    compare(Irregular, lambda *rows: torch.randn(*rows, 8, side, side), records, views)


@pytest.mark.parametrize("views", [1, 3])
def test_other_layers_go_through_opacus(views):
    def build():
        return nn.Sequential(nn.Conv2d(4, 4, 3, groups=2), nn.Flatten(2), nn.Conv1d(4, 2, 2))

    compare(build, lambda *rows: torch.randn(*rows, 4, 5, 5), 70, views)


@pytest.mark.parametrize(
    ("positions", "slopes"), [([[1e4, 1], [1e4, 0]], [1, -1]), ([[1e-24, 1e-24], [0, 0]], [1e18, 0])]
)
def test_rounding_and_underflow_cannot_hide_a_gradient_from_clipping(positions, slopes):
    model, inputs = nn.Linear(2, 8, bias=False), torch.tensor([positions])

    def losses(batch):
        return (model(inputs[batch]).sum(2) * torch.tensor(slopes)).sum(1)

    with gradients.clipped_sums(model, losses, 1e-7) as batch_sum:
        assert flat(batch_sum(torch.arange(1))).norm() <= 1e-7


@pytest.mark.parametrize("views", [1, 4])
@pytest.mark.parametrize("slope", [1e-20, 1, 1e9, 1e14, 1e25])
def test_no_size_of_input_or_gradient_gets_past_the_clip_norm(views, slope):
    with seeded(0):
        model, inputs, slopes = nn.Linear(8, 8, bias=False), torch.randn(views, 8), torch.randn(views, 8)
    for size in torch.logspace(0, 37, 150):

        def losses(_, size=size):
            return (model(size * inputs) * slope * slopes).sum()[None]

        with gradients.clipped_sums(model, losses, 1e-3, views) as batch_sum:
            assert flat(batch_sum(torch.arange(1))).norm() <= 1.0001e-3


def test_a_layer_that_does_not_see_the_records_row_by_row_is_refused():
    model = nn.Linear(2, 2)
    with (
        gradients.clipped_sums(model, lambda batch: model(torch.ones(1, 2)).sum() * batch, 1) as batch_sum,
        pytest.raises(PrivacyError, match="one row for each view"),
    ):
        batch_sum(torch.arange(3))
