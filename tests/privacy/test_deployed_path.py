"""What a deployed site really draws, with its ledger and limits. Each check must catch a planted fault."""

from types import SimpleNamespace

import pytest
import torch

from fedgen.config.limits import Limits
from fedgen.federation.site import Site
from fedgen.privacy import mechanism, sgd
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.randomness import SecretStream
from tests.helpers import SMALL_PRIOR, settings_for, stripes

DATA = stripes((1500, 0, 0))
JOB = settings_for(DATA, SMALL_PRIOR | {"denoiser.steps": 10}).job()
ADD_NOISE, NEW_STREAM = mechanism.add_noise, SecretStream.__init__


def watched(folder):
    """One job's `noises`, in units of the spread that is accounted, and its `batches`."""
    seen, add_noise, draw = SimpleNamespace(noises=[], batches=[]), mechanism.add_noise, sgd.Batches.of

    def noised(total, sensitivity, multiplier, stream):
        result = add_noise(total, sensitivity, multiplier, stream)
        seen.noises.append((result - total) / (sensitivity * multiplier))
        return result

    def drawn(self, step):
        seen.batches.append((batch := draw(self, step)).tolist())
        return batch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mechanism, "add_noise", noised)
        patch.setattr(sgd.Batches, "of", drawn)
        Site("a", DATA, Ledger(folder), limits=Limits(max_epsilon=10.0)).answer("job", JOB)
    return seen


def faults_in(folder):
    first, second = watched(folder / "first"), watched(folder / "second")
    large = [noise for noise in first.noises if noise.numel() > 500]
    squares = [noise for noise in large if noise.ndim == 2 and noise.shape[0] == noise.shape[1]]
    assert squares and first.batches
    beside = torch.cat([noise[~torch.eye(len(noise), dtype=torch.bool)] for noise in squares])
    found = {
        "spread": any(abs(noise.std() - 1) > 0.2 for noise in large),
        "off-diagonal": abs(beside.std() - 1) > 0.2,
        "batches": first.batches[0] == second.batches[0],
        "key": torch.equal(first.noises[0], second.noises[0]),
    }
    return {name for name, is_there in found.items() if is_there}


def ignoring_the_sensitivity(total, _, multiplier, stream):
    return ADD_NOISE(total, 1.0, multiplier, stream)


def only_on_the_diagonal(total, *rest):
    noised = ADD_NOISE(total, *rest)
    is_square = total.ndim == 2 and total.shape[0] == total.shape[1]
    return total + (noised - total).diag().diag() if is_square else noised


def test_a_deployed_site_has_none_of_the_faults(tmp_path):
    assert faults_in(tmp_path) == set()


@pytest.mark.parametrize(
    ("fault", "owner", "name", "planted"),
    [
        ("spread", mechanism, "add_noise", ignoring_the_sensitivity),
        ("off-diagonal", mechanism, "add_noise", only_on_the_diagonal),
        ("batches", sgd.Batches, "of", lambda self, step: torch.arange(step % 10, len(self.steps), 10)),
        ("key", SecretStream, "__init__", lambda self, key=None: NEW_STREAM(self, bytes(32))),
    ],
)
def test_a_planted_fault_is_caught(tmp_path, monkeypatch, fault, owner, name, planted):
    monkeypatch.setattr(owner, name, planted)
    assert fault in faults_in(tmp_path)
