import os
import re
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="reads the report of GNU's OpenMP")
@pytest.mark.parametrize(
    ("own", "spins"), [({}, 1000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0), ({"GOMP_SPINCOUNT": "77"}, 77)]
)
def test_waiting_threads_spin_briefly_unless_the_user_chose_otherwise(own, spins):
    clean = {name: value for name, value in os.environ.items() if not re.match("G?OMP_|KMP_", name)}
    shown = subprocess.run(
        [sys.executable, "-c", "import fedgen, torch"],
        env=clean | own | {"OMP_DISPLAY_ENV": "VERBOSE"},
        capture_output=True,
        text=True,
    )
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown.stderr
