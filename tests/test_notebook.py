"""The example notebook, in a real kernel, with a smaller prior and fewer samples."""

import re
from pathlib import Path

import nbclient
import nbformat

AMOUNTS = '"sampling.count": 3000'
FEWER = '"sampling.count": 1000, "prior.components": 1, "prior.dimensions": 32'


def test_the_tour_runs_and_shows_tables_and_a_picture(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    notebook = nbformat.read(Path(__file__).parents[1] / "docs/tour.ipynb", 4)
    [first] = (cell for cell in notebook.cells if AMOUNTS in cell.source)
    first.source = first.source.replace(AMOUNTS, FEWER)
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    run, samples, _, own, bench = (cell.outputs[-1].data for cell in notebook.cells if "outputs" in cell)
    for shown in (run, own):
        assert float(re.search(r"<td>([\d.]+)% on [\d,]+ test images", shown["text/html"])[1]) > 40
    assert "image/png" in samples
    assert len(re.findall(r"<td><b>[\d.]+</b></td>", bench["text/html"])) == 2
    assert "Failed" not in bench["text/plain"]
