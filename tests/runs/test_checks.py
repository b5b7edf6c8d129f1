import json

import pytest
import safetensors.torch
import torch

from fedgen.errors import ReleaseError
from fedgen.runs.checks import checked_release
from tests.helpers import make_release, stripes


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return make_release(tmp_path_factory.mktemp("release") / "site", stripes())


def rewritten(sound, path, tensors=(), metadata=()):
    values = {name: value for name, value in (sound.tensors("") | dict(tensors)).items() if value is not None}
    text = json.dumps(sound.metadata.model_dump() | dict(metadata))
    safetensors.torch.save_file(values, path, {"fedgen": text})
    return path


def test_a_sound_release_passes(sound, tmp_path):
    assert (
        checked_release(rewritten(sound, tmp_path / "copy"), "site", sound.metadata.job).shapes
        == sound.shapes
    )


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"counts": None}, {}, "lacks the tensor 'counts'"),
        ({"counts": torch.zeros(4)}, {}, "'counts' does not fit"),
        ({"counts": torch.zeros(3).double()}, {}, "not float32"),
        ({"counts": torch.tensor([1, 2, torch.nan])}, {}, "non-finite"),
        ({"counts": torch.tensor([1, 2, 1e30])}, {}, "absurdly large"),
        ({"extra": torch.zeros(1)}, {}, "'extra' does not fit"),
        ({"prior.0.scatter": torch.zeros(999)}, {}, "'prior.0.scatter' does not fit"),
        ({"prior.0.means": torch.zeros(999, 4)}, {}, "lacks the tensor 'prior.0.factors'"),
        ({"denoiser.last.bias": torch.zeros(2)}, {}, "does not fit"),
        ({}, {"format": 3}, "newer fedgen"),
        ({}, {"note": "more"}, "does not follow"),
        ({}, {"site": "other"}, "another site"),
        ({}, {"epsilon": 11}, "guarantee"),
        ({}, {"epsilon": None}, "guarantee"),
    ],
)
def test_an_unsound_release_is_refused_with_its_cause(sound, tmp_path, tensors, metadata, cause):
    with pytest.raises(ReleaseError, match=cause):
        checked_release(rewritten(sound, tmp_path / "bad", tensors, metadata), "site", sound.metadata.job)


def test_another_class_list_is_refused(sound):
    with pytest.raises(ReleaseError, match="'classes'"):
        checked_release(
            sound.path, "site", sound.metadata.job.model_copy(update={"classes": ("a", "b", "c")})
        )


@pytest.mark.parametrize("length", [0, 5, 200, -1])
def test_a_cut_off_release_is_refused(sound, tmp_path, length):
    (tmp_path / "cut").write_bytes(sound.path.read_bytes()[:length])
    with pytest.raises(ReleaseError, match="cut off"):
        checked_release(tmp_path / "cut", "site", sound.metadata.job)
