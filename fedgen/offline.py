"""Switch off the calls that fedgen's dependencies make, by default, to hosts that the user never named."""

import os
import sys

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # A cluster made by `ray start` posts once even with statistics off. Port 9 is the discard port.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}

# These modules copy their switch while they are imported. Ray reads its two whenever it needs them.
COPIES = (
    ("flwr.supercore.telemetry", "FLWR_TELEMETRY_ENABLED", "0"),
    ("flwr_datasets.common.telemetry", "FLWR_TELEMETRY_ENABLED", "0"),
    ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY", True),
    ("diffusers.utils.hub_utils", "HF_HUB_DISABLE_TELEMETRY", True),
)


def switch_off_outside_calls() -> None:
    """Set the switches for this process and its children, even if the libraries are already imported."""
    os.environ.update(SWITCHES)
    for module, name, value in COPIES:
        if imported := sys.modules.get(module):
            setattr(imported, name, value)
