"""A command loads only the large libraries that it uses, since each takes about a second."""

import subprocess
import sys
import zipfile
from pathlib import Path

STORED = Path(__file__).parent / "stored/format-1-revision-2.zip"
RUN = "runs/feddiff-9c5b2d11"
LARGE = {"torch", "torch._dynamo", "scipy.stats", "transformers", "diffusers", "flwr", "ray", "pandas"}
# One interpreter runs them in this order, so a command also has what the earlier ones loaded.
LOADED = {
    "--help": set(),
    f"status {RUN}": set(),
    "privacy show north --html statement.html": set(),
    f"privacy show {RUN}/releases/client-0.safetensors": set(),
    f"privacy show {RUN}/classifier.safetensors": set(),
    "provision new-kits data.source=demo --host localhost --port 8443 --sites a,b": set(),
    "provision new-kits --add c": set(),
    "request new-kit --name d": set(),
    "provision new-kits --sign new-kit/d.csr": set(),
    "request other-kit --name e": set(),
    "provision new-kits --sign other-kit/e.csr": set(),
    "provision new-kits --roster d,e": set(),
    "roster new-kits": set(),
    "data data.npz --export exported.npz": set(),
    f"predict {RUN} data.npz --out predictions.csv": {"torch"},
    f"evaluate {RUN} data.npz": {"torch"},
}
SCRIPT = """
import sys
from fedgen.cli import app

with open("loaded.txt", "w") as loaded:
    for words in sys.argv[1:]:
        assert not app(words.split(), standalone_mode=False)
        print(*sys.modules, file=loaded)
"""


def test_commands_load_only_the_large_libraries_that_they_use(tmp_path):
    with zipfile.ZipFile(STORED) as stored:
        stored.extractall(tmp_path)
    subprocess.run([sys.executable, "-c", SCRIPT, *LOADED], cwd=tmp_path, check=True)
    lines = (tmp_path / "loaded.txt").read_text().splitlines()
    assert {words: LARGE & set(line.split()) for words, line in zip(LOADED, lines, strict=True)} == LOADED
