"""How `format-1-revision-2.zip` was made. This is a record, which runs only against a checkout of 58a38de:

    mkdir /tmp/fixture && cd /tmp/fixture && PYTHONPATH=CHECKOUT python THIS_FILE ZIP

Three things keep the zip small. Large tensors are rounded as they are saved, since noise does not compress.
Files with equal content are stored once, and `copies.json` names the others. Reports, pictures and ONNX files
are left out, except for the federation's, and so are some runs' latents for adapting.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from typer.testing import CliRunner

import fedgen
from fedgen import release
from fedgen.cli import app
from fedgen.config.data import DataSettings
from fedgen.data import sources
from fedgen.progress import silent
from tests.data.dicom_files import write_dicom
from tests.encoders.helpers import write_encoder

CLASSES = ("shirt", "pullover", "dress")
IN_DEMO = (0, 2, 3)
ONE_SITE = "data.source=data.npz partition.clients=1 partition.scheme=even"
TWO_SITES = "data.source=data.npz partition.clients=2 partition.scheme=by_class partition.alpha=0.2"
PEOPLE = "data.source=people.npz partition.scheme=even prior.dimensions=16"
ENCODER = "codec.kind=encoder codec.model=vit"
SERVER = "sampling.count=60 classifier.kind=linear classifier.epochs=100"
BUNDLE = f"{ONE_SITE} public.bundle=public prior.dimensions=4 denoiser.steps=6 {SERVER}"
RUNS = {
    "dct": f"run {TWO_SITES} prior.dimensions=16 sampling.count=60",
    "encoder": f"run {TWO_SITES} {ENCODER} denoiser.steps=6 sampling.count=60 --out encoder",
    "bundle": f"run {BUNDLE} --out bundle",
    "tuned": f"run {BUNDLE} public.tune=adapters --out tuned",
    "fedavg": f"run {TWO_SITES} strategy=fedavg fedavg.rounds=2 classifier.kind=linear --out fedavg",
    "statistics": f"run {ONE_SITE} strategy=statistics --out statistics",
    "statistics-encoder": f"run {TWO_SITES} strategy=statistics {ENCODER} --out statistics-encoder",
    "people": f"run {PEOPLE} partition.clients=2 {SERVER} --out people",
}
COMMANDS = RUNS | {
    "half-done": f"run {PEOPLE} partition.clients=3 sampling.count=1500 --out half-done",
    "bench": "bench suite.yaml --out bench --workers 1",
    "provision": f"provision kits data.classes={','.join(CLASSES)} data.size=8 data.channels=1 "
    f"data.test=test.npz prior.dimensions=16 {SERVER} "
    "--host 127.0.0.1 --port 48443 --sites north,south,west",
    "first": "server kits/server --out first",
    "second": "server kits/server privacy.epsilon=8 denoiser.steps=6 --out second",
    "north": "client kits/sites/north --data scans --state north --max-epsilon 18",
    "south": "client kits/sites/south --data south.npz --state south --max-epsilon 18",
    "west": "client kits/sites/west --data scans --state west --max-epsilon 10 --release-to west.safetensors",
    "adapt": "adapt fetched/north.safetensors --data scans --site north --out own.safetensors",
}
ANEW = "sampling.count=2000 sampling.pictures=30 data.test=test.npz"
SUITE = """\
base: {data.source: people.npz, partition.clients: 1, partition.scheme: even, classifier.kind: linear}
cases:
  FedDiff: {prior.dimensions: 4, sampling.count: 60, classifier.epochs: 100}
  FedAvg: {strategy: fedavg}
seeds: [0]
"""
LEFT_OUT = (
    r".*(lock|\.key|\.crt)|public\.npz|(?!first/|fetched/).*\.(html|onnx|png|pdf|svg)"
    r"|(bundle|tuned|bench|people)/.*latents.*"
)


def invoke(command, status=0):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    sys.stdout.write(f"$ fedgen {command}\n{result.output}")
    assert result.exit_code == status


def interrupt(command, site):
    """Ctrl-C, when this site has been charged and has a checkpoint, but no release."""

    def stop(name, *rest, pack=release.pack):
        if name == site:
            raise KeyboardInterrupt
        return pack(name, *rest)

    with mock.patch.object(release, "pack", stop):
        invoke(command, status=130)


@contextmanager
def serving(command):
    with subprocess.Popen([sys.executable, "-m", "fedgen", *command.split()]) as server:
        try:
            yield server
        finally:
            server.send_signal(signal.SIGINT)


def save_rounded(tensors, metadata=None, save=safetensors.torch.save):
    """Axes have to stay nearly orthogonal, and a scatter matrix is mostly noise."""

    def rounded(name, values):
        if values.numel() < 2000 or not values.is_floating_point() or not values.any():
            return values
        parts = 32 if "axes" in name else 1 if name.endswith("scatter") else 4
        step = 2 ** (values[values != 0].abs().median() / parts).log2().round()
        return (values / step).round() * step + 0

    return save({name: rounded(name, values) for name, values in tensors.items()}, metadata)


def write_data():
    """Three classes of the demo data. A patient has four images, and every tenth image has a copy."""
    demo = sources.load(DataSettings(size=(8, 8)), 0, silent)

    def three_classes(split):
        kept = np.isin(split.labels, IN_DEMO)
        return split.images[kept], np.searchsorted(IN_DEMO, split.labels[kept])

    images, labels = three_classes(demo.train)
    test_images, test_labels = three_classes(demo.test)
    test = {"test_images": test_images, "test_labels": test_labels, "classes": CLASSES}
    np.savez("data.npz", train_images=images[:1100], train_labels=labels[:1100], **test)
    np.savez("test.npz", images=test_images, labels=test_labels, classes=CLASSES)
    np.savez("public.npz", images=images[1100:1250], labels=labels[1100:1250], classes=CLASSES)
    np.savez("south.npz", images=images[1250:1450], labels=labels[1250:1450], classes=CLASSES)

    def patients(start, each):
        rows = np.concatenate([start + np.flatnonzero(labels[start:] == label)[:each] for label in range(3)])
        at = np.concatenate([np.arange(len(rows)), np.arange(0, len(rows), 10)])
        return {"images": images[rows[at]], "labels": labels[rows[at]], "patient": [f"P{n // 4}" for n in at]}

    np.savez("people.npz", **patients(1450, 160), classes=CLASSES)
    for number, (image, label, patient) in enumerate(zip(*patients(2500, 32).values(), strict=True)):
        write_dicom(f"scans/{CLASSES[label]}/{number:03}.dcm", image.reshape(8, 8), patient)


def simulate():
    write_encoder(Path("vit"))
    steps = "pretrain.autoencoder_steps=200 pretrain.denoiser_steps=100 pretrain.extractor_steps=30"
    invoke(f"pretrain public.npz pretrain.channels=8 {steps} --out public")
    for command in RUNS.values():
        invoke(command)
    interrupt(COMMANDS["half-done"], "client-1")
    Path("suite.yaml").write_text(SUITE)
    invoke(COMMANDS["bench"])


def deploy():
    invoke(COMMANDS["provision"])
    invoke("provision kits --revoke west")
    interrupt(COMMANDS["west"], "west")
    with serving(COMMANDS["first"]):
        invoke(f"{COMMANDS['north']} --check --timeout 60")
    shutil.copytree("first", "first-unanswered")
    with serving(COMMANDS["first"]) as server:
        invoke(COMMANDS["south"])
        invoke(f"{COMMANDS['north']} --fetch fetched/north.safetensors")
        server.wait()
    invoke(COMMANDS["adapt"])
    with serving(COMMANDS["second"]):
        interrupt(COMMANDS["north"], "north")


def write_expected():
    """Each classifier's logits for six test images and its accuracy on all, and each run's score anew."""
    runs = {name: name for name in (*RUNS, "first")} | {"dct": str(next(Path("runs").iterdir()))}
    paths = runs | {"fetched": "fetched/north.safetensors", "adapted": "own.safetensors"}
    expected = {"commands": COMMANDS, "paths": paths, "logits": {}, "evaluated": {}, "anew": {}}
    images = torch.tensor(np.load("test.npz")["images"][:6]).permute(0, 3, 1, 2) / 255
    for name, path in paths.items():
        expected["logits"][name] = fedgen.load(path)(images).tolist()
        expected["evaluated"][name] = fedgen.evaluate(path, "test.npz").accuracy
    for name, path in runs.items():
        out = Path("/tmp/fixture-anew", name)
        invoke(f"aggregate {path} {ANEW} --out {out}")
        expected["anew"][name] = json.loads((out / "result.json").read_text())["accuracy"]
    Path("expected.json").write_text(json.dumps(expected, indent=1))


def pack(path):
    first_with = {}
    copies = {}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        for file in sorted(filter(Path.is_file, Path().rglob("*"))):
            if re.fullmatch(LEFT_OUT, str(file)):
                continue
            first = first_with.setdefault(file.read_bytes(), file)
            if first == file or file.suffix == ".dcm":
                archive.write(file)
            else:
                copies[str(file)] = str(first)
        archive.writestr("copies.json", json.dumps(copies, indent=1))


if __name__ == "__main__":
    os.environ["FEDGEN_STATE"] = "state"
    os.environ["FEDGEN_CACHE"] = "/tmp/fixture-cache"
    write_data()
    with mock.patch.object(safetensors.torch, "save", save_rounded):
        simulate()
        deploy()
    write_expected()
    pack(sys.argv[1])
