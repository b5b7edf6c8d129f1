"""`fedgen adapt`, `fedgen plan`, and the comparison in a simulation."""

import csv
import json
import re
import shutil

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch

import fedgen
from fedgen.codecs.base import as_input
from fedgen.data.readers.npz import write_npz
from tests.deployment.federation import invoke
from tests.encoders.helpers import on_encoder, write_encoder
from tests.helpers import CLASSES, NO_DENOISER, QUICK, SMALL_PRIOR, USUAL_PRIOR, stripes, words, write_stripes

SMALL = QUICK | SMALL_PRIOR | NO_DENOISER
COUNTS = {"site10": (90, 90, 90), "site2": (90, 90, 0), "site3": (2, 90, 90)}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A run of three natural sites, of which the last has no test images."""
    folder = tmp_path_factory.mktemp("adapt")
    for seed, (name, counts) in enumerate(COUNTS.items()):
        write_stripes(folder / f"{name}.npz", seed, counts=counts)
    write_npz(folder / "site3.npz", stripes(COUNTS["site3"]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDGEN_STATE", str(folder / "state"))
        sites = ",".join(str(folder / f"{name}.npz") for name in COUNTS)
        (folder / "printed").write_text(
            invoke("run", *words(SMALL), f"data.sites={sites}", "--out", folder / "run")
        )
    return folder


def test_natural_sites_are_scored_on_their_own_test_images(work):
    clients = {one["name"]: one for one in json.loads((work / "run/result.json").read_text())["clients"]}
    assert list(clients) == ["site2", "site3", "site10"]
    assert clients["site2"]["scores"]["alone"] == pytest.approx(2 / 3)
    assert all(min(one["scores"]["adapted"], one["scores"]["federated"]) > 0.9 for one in clients.values())
    found = [(one["comparison"]["images"], one["comparison"]["own_images"]) for one in clients.values()]
    assert found == [(90, True), (180, False), (90, True)]
    assert list(clients["site2"]["comparison"]["elsewhere"]) == ["site10"]
    assert re.search(r"site2 +90 own +66.7%", (work / "printed").read_text())

    page = (work / "run/report.html").read_text()
    assert page.index('id="sites"') < page.index('class="cards"')
    unmodelled = page.partition('id="unmodelled"')[2].partition("</table>")[0]
    assert re.findall("<bdi>(.*?)</bdi>", unmodelled) == ["site3", "top"]
    for part in ("sites", "site-matrix", "true-counts", "noised-counts", "clients"):
        names = re.findall(r"<bdi>(site\d+)<", page.partition(f'id="{part}"')[2])
        assert names.index("site2") < names.index("site10"), part


def test_the_report_for_sites_has_nothing_outside_the_guarantee(work):
    page = (work / "run/classifier.html").read_text()
    assert 'id="noised-counts"' in page
    assert not any(text in page for text in ("not private", 'id="sites"', "Accuracy<", str(work), "Time by"))


def test_a_dealt_partition_is_scored_on_request_from_the_same_releases(tmp_path):
    config = SMALL | {
        "data.source": write_stripes(tmp_path / "all.npz", counts=(60, 60, 60)),
        "partition.clients": 2,
    }
    assert fedgen.run(config, out=tmp_path / "run").site_scores == {}
    before = [path.read_bytes() for path in sorted(tmp_path.glob("run/releases/*"))]
    result = fedgen.run(config | {"report.site_scores": True}, out=tmp_path / "run")
    assert [(one.comparison.images, one.comparison.own_images) for one in result.clients] == [(90, False)] * 2
    assert [path.read_bytes() for path in sorted(tmp_path.glob("run/releases/*"))] == before


def test_the_command_matches_the_simulation_and_its_file_works_everywhere(work, tmp_path):
    own, source = tmp_path / "own.safetensors", work / "site2.npz"
    printed = invoke("adapt", work / "run", "--data", source, "--site", "site2", "--out", own)
    simulated = json.loads((work / "run/result.json").read_text())["clients"][0]["scores"]
    for kind, accuracy in simulated.items():
        assert re.search(rf"{kind} +{accuracy:.3f} \(\d", printed)
    assert "knows 'bottom'" in printed
    assert "NOT PRIVATE" in printed
    assert "NOT PRIVATE" in invoke("privacy", "show", own)
    assert json.loads(invoke("evaluate", own, source, "--json"))["accuracy"] == simulated["adapted"]
    assert "bottom" in invoke("predict", own, source).partition("\n")[2]

    model, images = fedgen.load(own), as_input(stripes((2, 2, 2)).images, torch.device("cpu"))
    session = onnxruntime.InferenceSession(tmp_path / "own.onnx")
    assert model.classes == CLASSES
    assert session.get_modelmeta().custom_metadata_map["private"] == "false"
    np.testing.assert_allclose(
        session.run(None, {"images": images.numpy()})[0], model(images).detach(), atol=0.05, rtol=1e-3
    )
    assert [path.stat().st_mode & 0o077 for path in tmp_path.glob("own.*")] == [0, 0]
    with pytest.raises(fedgen.FedgenError, match="adapted already"):
        fedgen.adapt(own, source, tmp_path / "again")
    with pytest.raises(fedgen.FedgenError, match="no usable release"):
        invoke("aggregate", own, "--out", tmp_path / "sent")


def test_copied_files_do_and_nothing_else_is_overwritten(work, tmp_path):
    model, latents = tmp_path / "ours.safetensors", tmp_path / "ours.latents.safetensors"
    data = stripes((20, 20, 0))
    arrays = data.images, data.labels

    def refused(cause, out="own", **options):
        with pytest.raises(fedgen.FedgenError, match=cause):
            fedgen.adapt(model, arrays, tmp_path / out, **options)

    shutil.copy(work / "run/classifier.safetensors", model)
    shutil.copy(work / "run/classifier.onnx", tmp_path / "ours.onnx")
    refused("ours.latents.safetensors is missing")
    with safetensors.safe_open(work / "run/classifier.latents.safetensors", "np") as file:
        stored, facts = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
    for fault in ({"labels": stored["labels"] + 1}, {"latents": stored["latents"] * np.float16("nan")}):
        safetensors.numpy.save_file(stored | fault, latents, facts)
        refused("does not fit")
    shutil.copy(work / "run/classifier.latents.safetensors", latents)
    refused("will not overwrite", "ours.safetensors")
    refused("ours.onnx exists", "ours")
    refused("not made of a release of 'east'", site="east")
    refused("no use for privacy.epsilon", settings={"privacy.epsilon": 1})
    refused("several sites", settings={"data.pattern": "{site}/{class}/*"})
    refused("cannot be called", ".")
    elsewhere = fedgen.adapt(model, arrays, tmp_path / "own", settings={"data.test": work / "site2.npz"})
    assert (elsewhere.held_out, elsewhere.comparison.images) == (False, 90)
    made = fedgen.adapt(model, arrays, tmp_path / "own")
    assert (made.held_out, made.comparison.images, made.unseen) == (True, 8, ("bottom",))
    assert made.scores["adapted"] == 1


@pytest.mark.parametrize("kind", ["encoder", "cnn"])
def test_other_fronts_adapt_too(kind, tmp_path):
    changes = (
        USUAL_PRIOR | on_encoder(write_encoder(tmp_path / "encoder"))
        if kind == "encoder"
        else {"classifier.kind": kind}
    )
    source = write_stripes(tmp_path / "all.npz")
    result = fedgen.run(
        SMALL | changes | {"data.source": source, "partition.clients": 1}, out=tmp_path / "run"
    )
    shutil.rmtree(tmp_path / "encoder", ignore_errors=True)
    assert str(tmp_path) not in (tmp_path / "run/classifier.html").read_text()
    (tmp_path / "run/classifier.latents.safetensors").unlink()  # as in an older run
    made = fedgen.adapt(result, write_stripes(tmp_path / "own.npz", 5, counts=(30, 30, 0)), tmp_path / "own")
    assert made.scores["adapted"] > 0.8 > made.scores["alone"]
    assert json.loads(invoke("evaluate", made.file, source, "--json"))["accuracy"] == made.scores["adapted"]


def test_a_plan_sets_each_budget_and_size_beside_going_alone(tmp_path):
    source, out = write_stripes(tmp_path / "all.npz", counts=(90, 90, 90)), tmp_path / "plan"
    quick = *words(SMALL_PRIOR), "sampling.count=300", "classifier.batch_size=16", "--out", out
    printed = invoke("plan", source, *quick, "--epsilons", "20,0.01", "--sites", "2,3", "--site-size", 60)
    assert "NOT PRIVATE" in printed
    rows = list(csv.DictReader((out / "plan.csv").read_text().splitlines()))
    assert [(row["epsilon"], row["sites"], row["images_per_site"]) for row in rows] == [
        (epsilon, sites, "60") for epsilon in ("0.01", "20") for sites in "23"
    ]
    assert [row["federated"] for row in rows[:2]] == ["", ""]
    assert min(float(rows[-1][kind]) for kind in ("alone", "federated", "adapted", "shared")) > 0.9
    assert (out / "plan.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(fedgen.FedgenError, match="lower --site-size"):
        invoke("plan", source, *quick, "--site-size", 200)
