"""The tutorial's commands, as they are written."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save

from fedgen.privacy.ledger import Ledger
from fedgen.release import open_release
from tests.data.dicom_files import write_dicom
from tests.encoders.helpers import on_encoder, write_encoder
from tests.federation.relay import free_port
from tests.forks import search_path
from tests.helpers import stripes, words

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
SITES = {"north": 10, "south": 10, "west": 10, "east": 3}
SHORT = "denoiser.steps=2 sampling.count=600 sampling.steps=2"


def write_site(folder, seed):
    for split, counts in (("train", (100, 0, 70)), ("test", (20, 0, 20))):
        data = stripes(counts, seed=seed + len(split))
        for label, name in ((0, "healthy"), (2, "tumour")):
            for index, image in enumerate(data.images[data.labels == label, :, :, 0]):
                patient = f"PATIENT-{split}-{name}-{index // 2}"
                path = folder / split / name / (patient if folder.name == "west" else "") / f"IM{index}"
                path.parent.mkdir(parents=True, exist_ok=True)
                if folder.name == "west":
                    Image.fromarray(image).save(path.with_suffix(".png"))
                else:
                    stored = (image / 255 * 400 - 160 + 1024).astype(np.uint16)
                    write_dicom(path, stored, patient, RescaleSlope=1, RescaleIntercept=-1024)


def test_three_sites_go_from_their_files_to_an_evaluated_classifier(tmp_path):
    for seed, name in enumerate(SITES):
        write_site(tmp_path / name, 10 * seed)
    script = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), flags=re.DOTALL))
    shutil.copytree(tmp_path / "north/test", tmp_path / "new")
    small = on_encoder(write_encoder(tmp_path / "encoder"))
    script = script.replace("--port 8443", f"{SHORT} {' '.join(words(small))} --port {free_port()}")
    script = script.replace(" codec.kind=encoder \\", " \\").replace("facebook/dinov2-small", "./encoder")
    script = script.replace("--check", "--check --timeout 120")
    environment = os.environ | {"PATH": search_path()}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        ["sh", "-ec", script], cwd=tmp_path, env=environment, start_new_session=True, **output
    ) as shell:
        try:
            printed, _ = shell.communicate(timeout=600)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0, printed
    scores = [float(found) for found in re.findall(r"Balanced accuracy +([\d.]+)", printed)]
    assert len(scores) == 8, printed
    assert min(scores) >= 0.8
    for kind in ("alone", "federated", "adapted"):
        found = [float(one) for one in re.findall(rf"(?m)^ ?{kind} +([\d.]+) \(", printed)]
        assert len(found) == 4, printed
        assert min(found) >= 0.8
    assert "ε=10, δ=1e-05 for each person" in printed
    assert printed.count("Redoing the server's half") == 2
    result = json.loads((tmp_path / "runs/study/result.json").read_text())
    assert {one["name"]: round(one["epsilon"]) for one in result["clients"]} == SITES
    assert "data.group=PatientID" not in script and "privacy.unit" not in script
    assert (
        result["unit"] == "auto" and result["encoder"] and list(result["pooled_scores"]["sites"]) == ["north"]
    )
    rows = list(csv.DictReader((tmp_path / "patients.csv").read_text().splitlines()))
    assert len(rows) == 20 and sum(row["label"] in row["person"] for row in rows) >= 16
    for name in SITES:
        units = [charge.cost.unit for charge in Ledger(tmp_path / f"{name}-ledger").charges()]
        assert units == ["group"] * (2 if name == "north" else 1)
        counts = open_release(tmp_path / f"runs/study/releases/{name}.safetensors").tensor("counts")
        assert counts.sum() < (85 + 170) / 2 or SITES[name] < 10, "it counts images, and not patients"
    final = save(load_file(tmp_path / "runs/study/classifier.safetensors"))
    assert all(save(load_file(tmp_path / f"{name}.safetensors")) == final for name in ("north", "east"))
    assert not any(b"PATIENT" in path.read_bytes() for path in tmp_path.glob("runs/**/*.*") if path.is_file())
