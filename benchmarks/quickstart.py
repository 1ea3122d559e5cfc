"""The time of `make quickstart` in this checkout and in another: `python benchmarks/quickstart.py OTHER`.

Both must be set up. They run one after the other, each from an empty data folder.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path


def seconds(checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as data:
        command = ["make", "quickstart", "--assume-old=setup", f"QUICKSTART_KEYS=data_dir={data}"]
        start = time.perf_counter()
        subprocess.run(command, cwd=checkout, check=True, capture_output=True)
        return time.perf_counter() - start


if __name__ == "__main__":
    ours, other = seconds(Path(__file__).parents[1]), seconds(Path(sys.argv[1]))
    print(f"{ours:.0f} s against {other:.0f} s: {ours / other:.2f} of the time")
