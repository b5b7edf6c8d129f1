"""pyproject.toml declares what the source imports, and asks for Ray only where it can be had."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [line for name, lines in PROJECT["optional-dependencies"].items() if name != "dev" for line in lines]
DECLARED = {canonicalize_name(one.name): one for one in map(Requirement, PROJECT["dependencies"] + EXTRAS)}
# The newest Python for which Ray 2.55 has a wheel.
RAY_WHEELS = {
    ("linux", "x86_64"): 14,
    ("linux", "aarch64"): 14,
    ("linux", "ppc64le"): 0,
    ("darwin", "arm64"): 14,
    ("darwin", "x86_64"): 0,
    ("win32", "AMD64"): 12,
    ("win32", "ARM64"): 0,
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (one.name for one in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_every_import_is_declared():
    names = {name.partition(".")[0] for path in (ROOT / "fedgen").rglob("*.py") for name in imported(path)}
    providers = packages_distributions()
    assert not {
        name
        for name in names - sys.stdlib_module_names - {"fedgen"}
        if DECLARED.keys().isdisjoint(map(canonicalize_name, providers.get(name, [name])))
    }


@pytest.mark.parametrize(("system", "machine"), RAY_WHEELS)
def test_ray_is_required_exactly_where_it_has_a_wheel(system, machine):
    ray = DECLARED["ray"]
    assert ray.specifier == ">=2.55,<2.56", "look up the wheels of the new range"
    for minor in range(11, 17):
        place = {"sys_platform": system, "platform_machine": machine, "python_version": f"3.{minor}"}
        assert ray.marker.evaluate(place) == (minor <= RAY_WHEELS[system, machine]), minor
