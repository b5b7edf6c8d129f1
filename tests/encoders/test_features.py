"""Each image is encoded once, privately, and independently of the others."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch

from fedgen import files
from fedgen.errors import FedgenError
from fedgen.progress import Notice
from tests.encoders.helpers import encode, load_encoder, write_encoder
from tests.helpers import stripes


@pytest.fixture
def encoder(tmp_path):
    return load_encoder(write_encoder(tmp_path))


def watched(encoder):
    """A list that gains the number of images in each batch, less the blank ones that fill it."""
    seen = []
    encoder.register_forward_pre_hook(lambda _, inputs: seen.append(int(inputs[0].flatten(1).any(1).sum())))
    return seen


def database():
    return files.cache_folder() / "features" / "features.sqlite"


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_one_more_record_changes_no_others_features_even_where_position_matters(
    encoder, monkeypatch, precision
):
    monkeypatch.setenv("FEDGEN_FEATURE_CACHE_MB", "0")
    encoder.register_forward_hook(lambda _, inputs, rows: rows + torch.arange(len(rows))[:, None] + len(rows))
    images = stripes((9, 9, 9)).images
    whole = encode(encoder, images, precision=precision)
    for kept in (slice(1, None), slice(None, None, -1), slice(5, 6), slice(0)):
        np.testing.assert_array_equal(encode(encoder, images[kept], precision=precision), whole[kept])
    assert not database().exists()


def test_bfloat16_gives_nearly_the_same_features_and_is_cached_apart(encoder):
    exact, rough = (
        encode(encoder, stripes((9, 9, 9)).images, precision=one) for one in (torch.float32, torch.bfloat16)
    )
    assert 0 < np.abs(exact - rough).mean() < 0.03 * np.abs(exact).mean()


def test_an_image_is_encoded_once_in_whatever_set_it_comes(encoder, tmp_path):
    images, seen, events = stripes((20, 20, 20)).images, watched(encoder), []
    first = encode(encoder, images[[*range(40), 0, 0]], events.append)
    assert sum(seen) == 40
    done = [event.done for event in events]
    assert (done[0], done[-1], events[0].total) == (0, 40, 40)
    assert done == sorted(set(done))
    np.testing.assert_array_equal(encode(encoder, images[::-1])[:19:-1], first[:40])
    assert sum(seen) == 60
    assert (database().stat().st_mode & 0o777, database().parent.stat().st_mode & 0o777) == (0o600, 0o700)

    for other in (load_encoder(tmp_path, 24), load_encoder(write_encoder(tmp_path / "other", seed=1))):
        assert not np.allclose(encode(other, images[:40]), first[:40], atol=0.01)


def test_an_interrupted_encoding_carries_on(encoder, monkeypatch):
    monkeypatch.setattr("fedgen.encoders.features._SECONDS_BETWEEN_SAVES", -1)
    images, seen = stripes((20, 20, 20)).images, watched(encoder)
    saved = []

    def interrupt(step):
        if step.done >= 20:
            saved.append(step.done)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        encode(encoder, images, interrupt)
    assert sum(seen) < 60
    seen.clear()
    encode(encoder, images)
    assert sum(seen) == 60 - saved[0]


def test_the_cache_is_bounded_and_keeps_the_newest(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDGEN_FEATURE_CACHE_MB", "1")
    encoder = load_encoder(write_encoder(tmp_path, "ResNetForImageClassification", hidden_sizes=[8, 2048]), 8)
    sets, seen = [stripes((30, 30, 30), seed=seed).images for seed in range(6)], watched(encoder)
    for images in [*sets, sets[-1]]:
        encode(encoder, images)
    assert sum(seen) == 540
    assert database().stat().st_size < 1.5e6
    encode(encoder, sets[0])
    assert sum(seen) == 630

    monkeypatch.setenv("FEDGEN_FEATURE_CACHE_MB", "2GB")
    with pytest.raises(FedgenError, match="give whole megabytes"):
        encode(encoder, sets[0])


def test_a_damaged_cache_costs_only_time(encoder):
    images, events = stripes((5, 5, 5)).images, []
    expected = encode(encoder, images)
    database().write_bytes(b"damaged" * 1000)
    np.testing.assert_array_equal(encode(encoder, images, events.append), expected)
    [warning] = [event.text for event in events if isinstance(event, Notice)]
    assert str(database()) in warning


@pytest.mark.parametrize("damage", ["zeroblob(length(value))", "substr(value, 3)", "NULL", "7"])
def test_a_damaged_entry_is_encoded_again_and_replaced(encoder, damage):
    images, seen = stripes((5, 5, 5)).images, watched(encoder)
    expected = encode(encoder, images)
    with closing(sqlite3.connect(database())) as stored, stored:
        stored.execute(f"UPDATE features SET value = {damage} WHERE rowid <= 2")
    for _ in range(2):
        np.testing.assert_array_equal(encode(encoder, images), expected)
        assert sum(seen) == 17
