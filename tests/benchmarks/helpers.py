"""Suite files, and the CSV files that a bench writes."""

import csv

import yaml

from tests.helpers import LIGHT

TINY = LIGHT | {
    "partition.clients": 2,
    "prior.components": 1,
    "privacy.epsilon": "inf",
    "sampling.count": 150,
    "classifier.kind": "linear",
    "classifier.epochs": 1,
}


def write_suite(folder, name="suite", **parts):
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(parts, sort_keys=False))
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
