import pytest
import torch

from fedgen.config.privacy import PrivacySettings
from fedgen.devices import seeded
from fedgen.federation.site import Site
from fedgen.privacy import training
from fedgen.privacy.budget import Budget
from fedgen.privacy.checkpoint import Checkpoint
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.plan import Training, make_plan
from fedgen.privacy.randomness import SecretStream
from tests.helpers import settings_for, stripes


def test_a_resumed_training_ends_where_an_unbroken_one_does(tmp_path, monkeypatch):
    monkeypatch.setattr("fedgen.privacy.checkpoint._SHORTEST_INTERVAL", 0)
    monkeypatch.setattr("fedgen.privacy.checkpoint._PATIENCE", 0)
    settings, inputs = training.Optimiser(0.01, ema=0.9), torch.eye(3)
    plan = make_plan(PrivacySettings(epsilon="inf"), (), Training("denoiser", 1, 8))

    def train(path, stop=2.0):
        def on_step(done):
            if done >= stop:
                raise KeyboardInterrupt

        with seeded(0):
            network = torch.nn.Linear(3, 2)
        budget, checkpoint = Budget(plan, SecretStream()), Checkpoint(path)
        training.train(
            network, lambda at: (network(inputs[at]) ** 2).sum(1), 3, 3, settings, budget, checkpoint, on_step
        )
        return network.weight

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "saved", stop=0.5)
    assert int(Checkpoint(tmp_path / "saved").get("training")["steps"]) == 4
    assert torch.equal(train(tmp_path / "saved"), train(None))


def test_a_part_is_saved_again_as_it_was_offered_or_read(tmp_path):
    weights, first = torch.zeros(2), Checkpoint(tmp_path / "saved")
    first.offer("training", lambda: {"weights": weights}, now=True)
    weights += 1
    first.once("other", dict)
    second = Checkpoint(tmp_path / "saved")
    second.get("training")["weights"] += 1
    second.once("third", dict)
    assert not Checkpoint(tmp_path / "saved").get("training")["weights"].any()


def test_a_stop_in_the_second_training_repeats_no_step_of_the_first(tmp_path):
    data, seen = stripes(), []

    def on_step(done):
        seen.append(done)
        if len(seen) == 8:
            raise KeyboardInterrupt

    site, job = Site("a", data, Ledger(tmp_path), on_step=on_step), settings_for(data).job()
    with pytest.raises(KeyboardInterrupt):
        site.stored_answer("job", job)
    site.stored_answer("job", job)
    assert (seen[5], min(seen[6:]) > 0.5, seen[-1]) == (0.5, True, 1)
