"""That training does what the accounting of balanced sampling and of splitting assumes."""

import pytest
import torch
from scipy import stats
from torch import nn

from fedgen.classifier.networks import make_network
from fedgen.devices import seeded
from fedgen.diffusion.networks import ConvNet, UNet
from fedgen.errors import PrivacyError
from fedgen.privacy import mechanism, sgd, submodels, training
from fedgen.privacy.budget import Budget
from fedgen.privacy.checkpoint import Checkpoint
from fedgen.privacy.plan import Plan, Split, Training
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.sgd import Batches


def stream():
    return SecretStream.guessable(0, "test")


def budget(planned, source=None):
    return Budget(Plan((), planned, (), 1.0, 1e-5), source or stream())


@pytest.mark.parametrize(("steps", "epochs"), [(12, 3), (14, 4), (5, 5), (7, 1)])
def test_each_record_joins_one_uniform_step_of_each_epoch(steps, epochs):
    batches, joined = (
        Batches(3000, Training("", 0, steps, 1, epochs), stream(), None),
        torch.zeros(steps, 3000),
    )
    for step in range(steps):
        joined[step, batches.of(step)] = 1
    parts = joined.tensor_split([epoch * steps // epochs for epoch in range(1, epochs)])
    assert all(len(part) >= steps // epochs and (part.sum(0) == 1).all() for part in parts)
    if 1 < epochs < steps:
        # The cells are a record's steps in two epochs, so this also shows that those are independent.
        cells = (parts[0] @ parts[-1].T).flatten()
        assert stats.chisquare(cells.double()).pvalue > 0.01
        assert len(set(parts[0].sum(1).tolist())) > 1


def test_a_resumed_training_keeps_its_secret_schedule(tmp_path, monkeypatch):
    monkeypatch.setattr("fedgen.privacy.checkpoint._SHORTEST_INTERVAL", 0)
    monkeypatch.setattr("fedgen.privacy.checkpoint._PATIENCE", 0)
    model, uses = nn.Linear(1, 1), torch.zeros(200)

    def losses(batch):
        uses[batch] += 1
        return model(torch.ones(len(batch), 1))[:, 0]

    def train(on_step):
        charged, saved = budget(Training("", 0.2, 10, 1, 2), SecretStream()), Checkpoint(tmp_path / "saved")
        training.train(model, losses, 200, 200, training.Optimiser(0.1), charged, saved, on_step)

    with pytest.raises(ZeroDivisionError):
        train(lambda done: 1 / (done < 0.3))
    train(lambda _: None)
    assert (uses == 2).all()


def denoiser(kind, widths):
    model = kind(1, 1, widths, 3)
    return model, lambda images: model(images, torch.ones(len(images)), torch.zeros(len(images)).long())


def classifier(kind):
    model = make_network(kind, (8, 8), 1, 3)
    return model, model


MODELS = {
    "conv": lambda: denoiser(ConvNet, (8, 8, 8)),
    "unet": lambda: denoiser(UNet, (8, 8)),
    **{kind: lambda kind=kind: classifier(kind) for kind in ("cnn", "resnet", "mlp")},
}


def one_records_gradient(name, split, masks, monkeypatch):
    """Its split and its shared part, from a real step with two views and without the noise."""
    with seeded(0):
        model, apply = MODELS[name]()
        for parameter in model.parameters():
            parameter.data.normal_(0, 0.2)
        images = torch.randn(2, 1, 8, 8)
    monkeypatch.setattr(mechanism, "add_noise", lambda total, *_: total)
    monkeypatch.setattr(submodels, "draw_masks", lambda _, widths, *rest: masks(widths))
    charged = budget(Training("", 1, 1, 1, split=split))

    def losses(_):
        return 1e4 * apply(images).square().sum()[None]

    list(sgd.noised_gradients(model, losses, 1, charged, clip_norm=2, noised_count=1, views=2))
    apart = submodels.split_parameters(model, split)
    return [
        torch.cat([one.grad.flatten() for one in model.parameters() if (one in apart) == wanted])
        for wanted in (True, False)
    ]


@pytest.mark.parametrize("name", MODELS)
def test_a_dropout_mask_and_its_complement_touch_no_split_weight_in_common(name, monkeypatch):
    split, real = Split(2, 0.25, dropout=True), submodels.draw_masks
    (first, shared), (second, _) = (
        one_records_gradient(
            name,
            split,
            lambda widths, flip=flip: [m ^ flip for m in real(split, widths, 1, stream())],
            monkeypatch,
        )
        for flip in (False, True)
    )
    assert not (first.bool() & second.bool()).any()
    assert [first.norm(), second.norm(), shared.norm()] == pytest.approx([3**0.5, 3**0.5, 1], rel=1e-3)


def test_submodels_are_disjoint_and_each_record_draws_its_own(monkeypatch):
    split = Split(3, 0.5)
    first, second = submodels.draw_masks(split, [8, 5], 3000, stream())
    kinds, counts = torch.cat([first, second], dim=1).unique(dim=0, return_counts=True)
    assert (kinds.sum(0) == 1).all()
    assert len(counts) == 3
    assert stats.chisquare(counts).pvalue > 0.01

    def touched(part):
        def masks(widths):
            return [torch.arange(width)[None] % 3 == part for width in widths]

        return one_records_gradient("cnn", split, masks, monkeypatch)[0].bool()

    assert torch.stack([touched(part) for part in range(3)]).sum(0).max() == 1


def test_dropout_keeps_each_channel_with_chance_one_half():
    [masks] = submodels.draw_masks(Split(2, 0.5, dropout=True), [3], 4000, stream())
    counts = masks.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 8
    assert stats.chisquare(counts).pvalue > 0.01


def test_every_submodel_gets_the_whole_noise_at_every_step():
    model = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40))
    charged = budget(Training("", 1, 1, 1.5, split=Split(4, 0.25)))
    list(sgd.noised_gradients(model, None, 0, charged, clip_norm=2, noised_count=1))
    assert [layer.weight.grad.std() for layer in model] == pytest.approx([3, 3], rel=0.06)


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "model", [nn.Linear(2, 2), tied(), nn.Sequential(nn.Linear(2, 2), nn.PReLU(), nn.Linear(2, 2))]
)
def test_a_network_that_cannot_be_split_is_refused(model):
    charged = budget(Training("", 1, 1, 1, split=Split(2, 0.25)))
    with pytest.raises(PrivacyError, match="leave out submodels"):
        list(sgd.noised_gradients(model, None, 0, charged, clip_norm=1, noised_count=1))
