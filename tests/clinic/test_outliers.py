"""A site that contradicts the others."""

import json
from dataclasses import replace

import numpy as np
import pytest

import fedgen
from fedgen.data.readers.npz import write_npz
from fedgen.strategies.agreement import judgements
from tests.deployment.federation import invoke
from tests.helpers import LIGHT, NO_DENOISER, SMALL_PRIOR, make_release, stripes


def relabelled(data, labels):
    return replace(data, labels=np.array(labels)[data.labels])


def judged(folder, sites, changes=()):
    changes = NO_DENOISER | SMALL_PRIOR | {"privacy.reproducible": True} | dict(changes)
    return judgements(
        {name: make_release(folder / name, data, changes, name) for name, data in sites.items()}
    )


def sound(names, counts=(100, 100, 100)):
    return {name: stripes(counts, seed=ord(name)) for name in names}


def outliers(found):
    return {name: one.cause for name, one in found.items() if one.cause}


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (relabelled(stripes((900, 900, 900)), [1, 2, 0]), "its 'top' looks like their 'bottom'"),
        (relabelled(stripes(), [1, 0, 2]), "its 'middle' looks like their 'top'"),
        (replace(stripes(), images=255 - stripes().images), "inverted"),
    ],
)
def test_a_faulty_site_is_found_with_its_cause_even_if_it_is_the_largest(faulty, cause, tmp_path):
    found = judged(tmp_path, sound("abcd") | {"z": faulty})
    assert outliers(found).keys() == {"z"} and cause in found["z"].cause
    assert found["z"].agreement < 0.5 < min(found[name].agreement for name in "abcd")


def test_another_style_other_classes_and_much_noise_contradict_nothing(tmp_path):
    dim = replace(stripes(), images=stripes().images // 3 + 120)
    others = {
        "dim": dim,
        "lacking": stripes((150, 0, 150)),
        "one": stripes((0, 200, 0)),
        "tiny": stripes((5, 5, 5)),
    }
    found = judged(tmp_path, sound("abc") | others)
    assert not outliers(found) and found["one"].agreement is None and found["dim"].agreement > 0.3
    assert not outliers(judged(tmp_path, sound("abcdef"), {"privacy.epsilon": 1}))


def test_sites_whose_classes_are_all_alike_contradict_nothing(tmp_path):
    data = {name: stripes((900, 0, 0), seed=ord(name)) for name in "abcde"}
    alike = {name: replace(one, labels=np.arange(900) % 3) for name, one in data.items()}
    assert not outliers(judged(tmp_path, alike, {"privacy.epsilon": "inf"}))


@pytest.mark.parametrize("shifts", [(0, 1), (0, 0, 1, 1), (0, 1, 2)])
def test_without_a_majority_nobody_is_left_out(shifts, tmp_path):
    sites = {
        f"s{at}": relabelled(stripes(seed=at), np.roll(range(3), shift)) for at, shift in enumerate(shifts)
    }
    assert not outliers(judged(tmp_path, sites))


def test_a_run_leaves_it_out_says_so_and_takes_it_back_at_no_charge(tmp_path):
    sites = sound("ab") | {"z": relabelled(stripes((600, 600, 600)), [1, 2, 0])}
    data = {name: (one.images, one.labels) for name, one in sites.items()}
    config = {key: value for key, value in LIGHT.items() if key != "partition.clients"} | {
        "report.site_scores": False
    }
    test, out = (stripes(seed=9).images, stripes(seed=9).labels), tmp_path / "run"
    with pytest.warns(fedgen.FedgenWarning, match="z contradicts the other sites"):
        result = fedgen.run(config, data=data, test=test, out=out)
    assert [one.status for one in result.clients] == ["ok", "ok", "outlier"] and result.accuracy > 0.95
    assert "outlier" in invoke("status", out) and "and is left out" in (out / "report.html").read_text()
    assert "contradicts" not in (out / "classifier.html").read_text()
    assert (fedgen.predict(out, (drawn := fedgen.sample(out, 90)).images).labels == drawn.labels).mean() > 0.8
    sent = (out / "releases/z.safetensors").read_bytes()

    with pytest.warns(fedgen.FedgenWarning, match="It was kept"):
        kept = fedgen.run(config | {"server.outliers": "keep"}, data=data, test=test, out=out)
    assert len(kept.used) == 3 and kept.accuracy < 0.6
    assert (out / "releases/z.safetensors").read_bytes() == sent
    assert json.loads((out / "result.json").read_text())["clients"][2]["agreement"] < 0


def test_an_outliers_own_test_images_are_not_scored(tmp_path):
    for name, data in (sound("ab") | {"z": relabelled(stripes(), [1, 2, 0])}).items():
        write_npz(tmp_path / f"{name}.npz", data)
    config = {key: value for key, value in LIGHT.items() if key != "partition.clients"}
    with pytest.warns(fedgen.FedgenWarning):
        result = fedgen.run(
            config | {"data.sites": [str(one) for one in tmp_path.glob("*.npz")]}, out=tmp_path / "run"
        )
    assert (
        result.accuracy > 0.95 and result.metrics["images"] == 120 and result.comparisons.keys() == {"a", "b"}
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"privacy.noise": "shared"}, "the noise is shared"), ({"partition.clients": 2}, "too few sites")],
)
def test_a_run_says_when_nothing_was_checked(changes, cause, tmp_path):
    data = stripes().images, stripes().labels
    result = fedgen.run(LIGHT | {"partition.scheme": "even"} | changes, data=data, out=tmp_path)
    assert f"not checked, as {cause}" in result.agreement_line in (tmp_path / "report.html").read_text()
