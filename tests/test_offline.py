"""The switches are checked on stand-ins and by reading: no real library runs here with its calls on."""

import importlib
import inspect
import os
import sys
from types import SimpleNamespace

import pytest

from fedgen.offline import COPIES, switch_off_outside_calls


def test_switches_override_the_environment_and_touch_nothing_else(monkeypatch):
    environment = {"FLWR_TELEMETRY_ENABLED": "1", "RAY_USAGE_STATS_ENABLED": "1", "HOME": "/home/a"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        switch_off_outside_calls()
    assert environment == {
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "HOME": "/home/a",
    }


@pytest.mark.parametrize(("module", "name", "off"), COPIES)
def test_a_library_imported_before_fedgen_is_switched_off_too(monkeypatch, module, name, off):
    imported = SimpleNamespace(**{name: "on"})
    monkeypatch.setitem(sys.modules, module, imported)
    switch_off_outside_calls()
    assert getattr(imported, name) == off


@pytest.mark.parametrize(("module", "name", "off"), COPIES)
def test_the_libraries_keep_their_switches_where_fedgen_expects(module, name, off):
    switch_off_outside_calls()
    library = importlib.import_module(module)
    assert getattr(library, name) == off
    assert name in inspect.getsource(library)
