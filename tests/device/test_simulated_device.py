import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_the_checks_on_the_simulated_device_pass(data_dir, tmp_path):
    """They have a process of their own, since torch cannot forget a device."""
    checks = ["-m", "pytest", HERE / "checks.py", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'own'}"]
    own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(
        [sys.executable, HERE / "simulated_device.py", *checks],
        env=own | {"OMP_NUM_THREADS": "1", "EQUIDYN_TEST_DATA": str(data_dir)},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
