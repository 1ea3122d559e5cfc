"""Builds equidyn from the checkout and build/gpu-wheels, and proves it on this machine's GPU."""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from gpu_proof import ROOT, STAGES, install

STAGE_SECONDS = 8 * 60
TOTAL_SECONDS = 20 * 60


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="scripts/run_on_gpu.sh",
        description=__doc__,
        epilog="Any other arguments go to the kernels' benchmark.",
        allow_abbrev=False,
    )
    parser.add_argument("device", nargs="?", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    parser.add_argument("--out", type=Path, default=ROOT / "reports" / "gpu", help="default: reports/gpu")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the stages themselves")
    arguments, others = parser.parse_known_args()
    if others and "benchmark" not in arguments.stages:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    return arguments, others


def run_stage(command: Sequence[str | Path], log: IO[str], seconds: float | None) -> str:
    """Runs it with all that it starts, for at most so long. Returns the verdict."""
    with subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, process_group=0) as process:
        try:
            return "passed" if process.wait(seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            return "FAILED: stopped at its time limit"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    arguments, for_benchmark = parse_arguments()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the stage ends too
    install.check_packages()
    architectures = install.architecture(arguments.device)
    is_timed, out = arguments.device == "cuda", arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for stage in arguments.stages:  # an earlier verdict must not stand for this one
        (out / f"{stage}.md").unlink(missing_ok=True)

    passed = True
    first_start = start = time.monotonic()  # the build counts towards the first stage
    with (out / "log.txt").open("a", buffering=1) as log:
        print(f"Building. The tables and log.txt go to {out}.", flush=True)
        if not install.install(architectures, log):
            print(*(out / "log.txt").read_text(errors="replace").splitlines()[-40:], sep="\n")
            sys.exit("The build failed, so no stage can run.")
        for stage in arguments.stages:
            page = out / f"{stage}.md"
            print(f"\n===== {stage} =====", file=log)
            command = [str(install.PYTHON), "-u", "-m", "gpu_proof.stage", stage, arguments.device, str(page)]
            command += ["small" if arguments.small else "full", *for_benchmark]
            verdict = run_stage(command, log, start + STAGE_SECONDS - time.monotonic() if is_timed else None)
            passed &= verdict == "passed"
            summary = f"{stage}: {verdict}, after {time.monotonic() - start:.0f} s"
            with page.open("a") as file:
                print(f"\n**{summary}**", file=file)
            failures = [line for line in page.read_text().splitlines() if line.startswith("| FAILED |")]
            print(summary, *(f"  {line[:400]}" for line in failures), sep="\n", flush=True)
            start = time.monotonic()

    is_late = is_timed and start - first_start >= TOTAL_SECONDS
    print(f"In all {start - first_start:.0f} s" + (f": FAILED, over {TOTAL_SECONDS} s." if is_late else "."))
    return 0 if passed and not is_late else 1


if __name__ == "__main__":
    sys.exit(main())
