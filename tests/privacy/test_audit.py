import json
import math

import pytest
import torch
from typer.testing import CliRunner

from fedgen.cli import app
from fedgen.errors import FedgenError
from fedgen.privacy import mechanism
from fedgen.privacy.accounting import composition
from fedgen.privacy.accounting.events import Gaussian
from fedgen.privacy.audit import canaries
from fedgen.privacy.audit.attack import lower_bound
from fedgen.privacy.clipping import convolutions
from fedgen.privacy.clipping.per_record import Outer, Whole
from fedgen.privacy.people import People
from tests.privacy.test_deployed_path import ignoring_the_sensitivity, only_on_the_diagonal

SHORT = ["privacy.reproducible=true", "denoiser.steps=4", "denoiser.sample_rate=0.25"]


def privacy(*arguments):
    ran = CliRunner().invoke(app, ["privacy", *map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(ran.stdout) | {"status": ran.exit_code, "notes": ran.stderr}


def leave_out(monkeypatch, *attacks):
    """These take most of an audit's time. Without their evidence, a refutation must come from the others."""
    for attack in attacks:
        monkeypatch.setattr(canaries, attack, lambda *_: torch.zeros(1, canaries.CANARIES))


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["privacy.unit=group", "privacy.epsilon=3"],
        ["privacy.epsilon=3", "privacy.dropout=true", "denoiser.views=2"],
        [
            "privacy.epsilon=3",
            "strategy=fedavg",
            "fedavg.rounds=2",
            "local.epochs=1",
            "local.sample_rate=0.5",
        ],
    ],
)
def test_the_audit_has_power_and_stays_under_the_claim(words):
    found = privacy("audit", *SHORT, *words)
    assert 0.1 * found["epsilon_claimed"] < found["epsilon_lower_bound"] < found["epsilon_claimed"]
    assert found["status"] == 0


@pytest.mark.parametrize("removed", ["noise", "clipping"])
def test_without_noise_or_clipping_every_release_refutes_the_claim(removed, monkeypatch):
    real = mechanism.clip_factors
    if removed == "noise":
        monkeypatch.setattr(mechanism, "add_noise", lambda total, *_: total.double())
    else:
        monkeypatch.setattr(mechanism, "clip_factors", lambda norms, _: real(norms, math.inf))
    found = privacy("audit", *SHORT)
    sound = [
        name
        for name, part in found["parts"].items()
        if part["epsilon_lower_bound"] <= found["epsilon_claimed"]
    ]
    assert sound == (["counts"] if removed == "clipping" else [])
    assert found["epsilon_lower_bound"] > found["epsilon_claimed"] > 9.9
    assert found["status"] == 1


@pytest.mark.parametrize("piece", [Outer, Whole, convolutions._Convolution])
def test_the_audit_finds_one_kind_of_layer_left_out_of_the_norm(piece, monkeypatch):
    leave_out(monkeypatch, "through_counts", "through_moments")
    real = piece.squared_norms
    monkeypatch.setattr(piece, "squared_norms", lambda self: 0 * real(self))
    assert privacy("audit", *SHORT, "privacy.epsilon=2", "prior.enabled=false")["refuted"]


def test_the_audit_finds_a_quarter_of_the_noise_in_the_default_trainings_alone(monkeypatch):
    real = mechanism.add_noise

    def add_noise(total, bound, *rest):
        return real(total, bound / 4 if total.numel() == 10_240 else bound, *rest)

    monkeypatch.setattr(mechanism, "add_noise", add_noise)
    found = privacy("audit", "privacy.reproducible=true", "privacy.epsilon=1")
    over = [
        name for name, part in found["parts"].items() if part["epsilon_lower_bound"] > part["epsilon_claimed"]
    ]
    assert (over, found["status"]) == (["denoiser", "restorer"], 1)


@pytest.mark.parametrize("planted", [ignoring_the_sensitivity, only_on_the_diagonal])
def test_the_audit_finds_noise_of_the_wrong_shape(planted, monkeypatch):
    leave_out(monkeypatch, "through_counts")
    monkeypatch.setattr(mechanism, "add_noise", planted)
    assert privacy("audit", "privacy.reproducible=true", "denoiser.kind=none")["refuted"]


def test_the_audit_finds_people_who_are_treated_as_separate_records(monkeypatch):
    real = People.of
    monkeypatch.setattr(People, "of", lambda numbers: real(torch.arange(len(numbers))))
    parts = privacy("audit", *SHORT, "privacy.unit=group")["parts"]
    assert all(part["epsilon_lower_bound"] > part["epsilon_claimed"] for part in parts.values())


def test_the_bound_rarely_passes_a_gaussian_mechanisms_true_epsilon():
    generator, true = (
        torch.Generator().manual_seed(0),
        composition.epsilon([Gaussian(name="", mu_squared=1)], 1e-5),
    )
    bounds = []
    for _ in range(20):
        there = torch.rand(2000, generator=generator) < 0.5
        bounds.append(lower_bound(there + torch.randn(2000, generator=generator), there, 1e-5, 0.05))
    assert 0.6 * true < min(bounds) <= max(bounds) < true


def test_a_claim_that_canaries_cannot_test_is_refused():
    with pytest.raises(FedgenError, match="no claim to audit"):
        privacy("audit", "privacy.epsilon=inf")
    with pytest.raises(FedgenError, match="allows some canaries"):
        privacy("audit", "privacy.delta=0.01")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--sample-rate", 512 / 6000], 10.388),
        (["--participations", 25], 9.249),
        (["--participations", 25, "--accountant", "rdp"], 10.652),
        (["--participations", 25, "--submodels", 3], 9.249),
        (["--sample-rate", 512 / 6000, "--submodels", 3], 5.438),
        (["--sample-rate", 512 / 6000, "--submodels", 3, "--shared", 0.5], 7.521),
    ],
)
def test_the_calculator_and_its_inverse(flags, expected):
    common = ["--steps", 300, "--delta", 1e-5, *flags]
    found = privacy("epsilon", "--noise", 1, *common)
    assert found["epsilon"] == pytest.approx(expected, rel=2e-3)
    assert ("no credit" in found["notes"]) == ({"--participations", "--submodels"} <= set(flags))
    inverse = privacy("noise", "--epsilon", expected, *common)
    assert inverse["noise"] == pytest.approx(1, rel=3e-3)
    assert inverse["epsilon"] <= expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either --sample-rate"),
        (["--sample-rate", 0.1, "--participations", 2], "either --sample-rate"),
        (["--participations", 11], "--participations cannot be 11"),
        (["--sample-rate", "nan"], "--sample-rate cannot be nan"),
        (["--sample-rate", 0.1, "--delta", 0], "--delta cannot be 0"),
        (["--sample-rate", 0.1, "--noise", 0], "--noise cannot be 0"),
    ],
)
def test_the_calculator_names_what_is_wrong(flags, message):
    with pytest.raises(FedgenError, match=message):
        privacy("epsilon", "--noise", 1, "--steps", 10, *flags)
