"""Settings of format 1 keep their meaning."""

import zipfile
from pathlib import Path

import pytest

from fedgen.config.base import FORMAT
from fedgen.config.keys import flatten, nest
from fedgen.config.loading import any_job, carrying_on, differences, flat, load_settings, to_yaml
from fedgen.config.migrations import REMOVED, upgrade_card, upgrade_job
from fedgen.config.settings import Job
from fedgen.config.yaml_text import parse_yaml
from fedgen.errors import FedgenError

BUNDLE = {"public.bundle": "sha256:" + "0" * 64}
NO_PRIOR = {"prior.enabled": False}
# A command's words, what format 1 filled in for them, and the words that say the same today.
MEANINGS = [
    ({}, {}, {}),
    ({"denoiser.kind": "conv"}, {}, {}),
    ({"denoiser.kind": "unet", "denoiser.channels": "8,16"}, {}, {"denoiser.kind": "none"}),
    ({"codec.kind": "pixels"}, {}, {"codec.kind": "rgb"}),
    (NO_PRIOR | {"codec.kind": "pixels"}, {"denoiser.kind": "conv"}, NO_PRIOR | {"codec.kind": "pixels"}),
    (NO_PRIOR | {"denoiser.kind": "mlp"}, {}, NO_PRIOR | {"denoiser.kind": "mlp"}),
    (BUNDLE, {}, BUNDLE),
    (BUNDLE | {"denoiser.kind": "none", "public.retrieval": False}, {}, {"denoiser.kind": "none"}),
    (
        {"denoiser.kind": "none", "denoiser.steps": 6, "privacy.epsilon": ".inf"},
        {},
        {"denoiser.kind": "none", "privacy.epsilon": "inf"},
    ),
    ({"strategy": "statistics"}, {"revision": 1}, {"strategy": "statistics", "codec.kind": "scattering"}),
    (BUNDLE | {"public.rank": 4}, {"denoiser.kind": "conv"}, BUNDLE | {"public.tune": "adapters"}),
    (BUNDLE | NO_PRIOR, {"denoiser.kind": "conv"}, BUNDLE | NO_PRIOR | {"public.tune": "adapters"}),
    (BUNDLE | NO_PRIOR | {"denoiser.kind": "none"}, {}, BUNDLE | NO_PRIOR | {"denoiser.kind": "none"}),
    (
        {"strategy": "fedavg"},
        {
            "revision": 1,
            "prior.dimensions": 256,
            "denoiser.kind": "conv",
            "denoiser.steps": 100,
            "sampling.retrieved": 0.7,
            "dense.steps": 8,
        },
        {"strategy": "fedavg"},
    ),
]
FACTS = {"data.classes": "a,b", "data.size": 8, "data.channels": 1}
FORMER = {"privacy.unit": "record", "data.group": "none", "data.copies": "keep"}


@pytest.fixture(scope="module")
def listing():
    """Every setting at its default, as revision 2 stored them."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored/format-1-revision-2.zip") as archive:
        values = dict(flatten(parse_yaml(archive.read("people/config.yaml").decode(), "config.yaml")))
    own = ("data.source", "partition.clients", "partition.scheme", "prior.dimensions", "sampling.count")
    defaults = flat(load_settings())
    return values | FACTS | {key: defaults[key] for key in (*own, "classifier.kind", "classifier.epochs")}


@pytest.mark.parametrize(("words", "filled", "today"), MEANINGS)
def test_a_stored_listing_keeps_its_meaning_and_its_command(listing, words, filled, today):
    stored = load_settings(listing | filled | words)
    assert differences(stored, load_settings(FACTS | FORMER | today)) == []
    assert differences(carrying_on(load_settings(FACTS | words), stored, began_in=1), stored) == []
    assert load_settings(parse_yaml(to_yaml(stored), "config.yaml")) == stored


def test_a_new_run_takes_words_only_in_todays_meaning():
    pixels = load_settings({"codec.kind": "pixels"})
    assert carrying_on(pixels, load_settings({"codec.kind": "rgb"}), FORMAT) == pixels


@pytest.mark.parametrize("key", REMOVED)
def test_a_removed_setting_is_named(key):
    with pytest.raises(FedgenError, match=f"'{key}' has been removed"):
        load_settings({key: 1})


def test_a_later_format_is_named_before_its_settings():
    with pytest.raises(FedgenError, match=f"format {FORMAT + 1}; install"):
        load_settings({"novelty": 1, "format": FORMAT + 1})


@pytest.mark.parametrize("wild", [None, 3, [[]], {"a": {"b": []}}])
def test_a_crafted_old_job_fails_only_in_validation(listing, wild):
    for key in ("strategy", "denoiser.kind", "codec", "public.bundle", "revision", "prior.enabled"):
        with pytest.raises(ValueError, match="validation error"):
            Job.model_validate(upgrade_job(nest(listing | {key: wild})))


def test_a_stored_classifier_on_pixels_reads_the_same_latent():
    card = {"front": {"codec": {"kind": "pixels", "size": 32}, "coefficients": 4}}
    assert upgrade_card(card) == {"front": {"codec": {"kind": "rgb", "size": 32}, "coefficients": 4}}


def test_the_job_is_written_as_its_format_has_it():
    """Ledgers know a job by the hash of this text. To change it, raise FORMAT and add a migration."""
    stored = Path(__file__).with_name(f"job-{FORMAT}.json").read_text().strip()
    assert any_job(load_settings()).model_dump_json() == stored
