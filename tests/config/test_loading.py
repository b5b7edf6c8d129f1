import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgen.config.loading import load_settings, to_yaml
from fedgen.errors import FedgenError

ROOT = Path(__file__).parents[2]
TEXT = "privacy:\n  epsilon: 2\n  delta: 1e-6\ndata:\n  classes: [no, 010, 1.10, bénin]\n  size: 32\n"


def from_bytes(folder, content, *overrides):
    (folder / "settings.yaml").write_bytes(content)
    return load_settings(folder / "settings.yaml", overrides)


def test_values_take_their_settings_type(tmp_path):
    settings = from_bytes(tmp_path, TEXT.encode(), "privacy.epsilon=3", "partition.alpha=1e-4")
    assert (settings.privacy.epsilon, settings.privacy.delta, settings.partition.alpha) == (3, 1e-6, 1e-4)
    assert (settings.data.classes, settings.data.size) == (("no", "010", "1.10", "bénin"), (32, 32))


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("  ", "\t").encode(),
        TEXT.replace("  ", "\t", 1).encode(),
        TEXT.replace(" ", "\xa0").encode(),
        TEXT.replace(": ", ":\t").replace("\n", "\t# it's so\n").encode(),
        TEXT.replace("bénin", "\u201cbénin\u201d").encode(),
        f"{TEXT}engine: Local\n".encode(),
        f"---\n# settings\n{TEXT}fmf:\n...\n".encode(),
        TEXT.replace("privacy:\n  epsilon: 2\n  ", "privacy.epsilon: '2'\nprivacy.").encode(),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, content):
    assert from_bytes(tmp_path, content) == from_bytes(tmp_path, TEXT.encode())


@pytest.mark.parametrize("word", ["inf", ".inf", "Infinity"])
def test_stored_settings_read_back_equal(tmp_path, word):
    settings = from_bytes(tmp_path, TEXT.encode(), f"privacy.epsilon={word}", "data.classes=['null', '~', a]")
    assert settings.privacy.epsilon == math.inf
    assert from_bytes(tmp_path, to_yaml(settings).encode()) == settings


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epsilon=1", "did you mean 'privacy.epsilon'"),
        ("partition.client=3", "did you mean 'partition.clients'"),
        ("privacy=1", "is a section"),
        ("privacy.epsilon=-1", "cannot be -1: it should be greater than 0"),
        ("privacy.epsilon=nan", "cannot be nan"),
        ("privacy.epsilon=", "cannot be an empty value"),
        ("privacy.delta=1", "cannot be 1: it should be less than 1"),
        ("partition.clients=many", "cannot be many: it should be a valid integer"),
        ("engine=spark", "'local' or 'ray'"),
        ("seed", "write KEY=VALUE"),
        ("denoiser.kind=unet denoiser.channels=12,20", "multiples of 8"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(FedgenError, match=message):
        load_settings(None, override.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\nprivacy: [1,\n", "not valid YAML at line 3"),
        (b"seed: 1\nseed: 2\n", "'seed' is given twice"),
        (b"fmf.drop: 0\nfmf: {drop: 0.1}\n", "'fmf.drop' is given twice"),
        (b" \r\n", "is empty"),
        (b"sampling.count: 60.000", "write 60 or 60000"),
        (rb'data.source: "scans\new"', "control character; .* single quotes"),
        (rb'data.source: "scans\old"', "line 1 .* single quotes"),
        (b"data.pattern: {site}/{class}/*", "patterns in single quotes"),
        (b"data.pattern: '{label}/*'", "only {class}, {split}"),
        (b"- seed\n", "holds no settings"),
        (b"seed: 1\n---\nseed: 2\n", "2 YAML documents"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
        (b"seed: \x07", "not YAML text"),
    ],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    with pytest.raises(FedgenError, match=message):
        from_bytes(tmp_path, content)


@pytest.mark.parametrize("typed", [r"C:\new\x", r"'C:\new\x'", r'"C:\new\x"', r'"C:\\new\\x"'])
def test_a_windows_path_is_read_as_typed(tmp_path, typed):
    assert from_bytes(tmp_path, f"data.source: {typed}".encode()).data.source == r"C:\new\x"


NAMES = st.lists(
    st.sampled_from([*"a1 \t\n\xa0\u201c\u201d'\"#:,-\\[", "C:\\", "null", "long " * 20]), min_size=1
)


@given(st.lists(NAMES.map(lambda parts: "".join(parts).strip()[:400] or "a"), min_size=2, max_size=4))
def test_any_class_names_are_stored_and_read_back(tmp_path_factory, names):
    stored = load_settings({"data.classes": names})
    assert from_bytes(tmp_path_factory.mktemp("stored"), to_yaml(stored).encode()) == stored


def test_the_default_recipe_is_the_defaults():
    assert load_settings(ROOT / "strategies/feddiff.yaml") == load_settings()
