"""The proof of equidyn on a GPU machine without a network, which scripts/run_on_gpu.sh starts."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / "build" / "gpu-wheels"
WORK = ROOT / "build" / "gpu-proof"
"""Holds the environment, the build, the data and the runs."""

STAGES = ("kernels", "benchmark", "quick", "turbulence", "identity", "resume", "probes")
