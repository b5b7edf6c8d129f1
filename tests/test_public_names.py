"""What is offered stays offered, so the public names change only on purpose."""

import inspect
import re
from pathlib import Path

import fedgen
from fedgen import plugin

ROOT = Path(__file__).parents[1]
PUBLIC = {
    fedgen: {
        "FedgenError",
        "FedgenWarning",
        "Result",
        "adapt",
        "bench",
        "evaluate",
        "load",
        "predict",
        "run",
        "sample",
    },
    plugin: {
        *("ImageSet", "Job", "Plan", "ServerWork", "SiteWork"),
        *("Strategy", "Synthesis", "Training", "make_plan"),
    },
}


def test_the_public_names_and_arguments_are_these():
    for module, names in PUBLIC.items():
        assert set(module.__all__) == names
        assert all(hasattr(module, name) for name in names)
    run, load = (list(inspect.signature(one).parameters) for one in (fedgen.run, fedgen.load))
    assert run == ["config", "out", "data", "test", "classifier", "progress", "strategy", "partition"]
    assert load == ["run", "classifier"]


def test_docs_and_examples_import_no_inner_module():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("strategies/*/*.py")):
        imported = re.findall(r"(?m)^ *(?:from|import) (fedgen[\w.]*)", page.read_text(encoding="utf-8"))
        assert set(imported) <= {"fedgen", "fedgen.plugin"}, page.name
