"""One stage, in the environment that was built for it. Its exit status is 0 if every check passed."""

import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

from equidyn import ops
from gpu_proof import WORK, agreement, identity, kernels, resume, timing
from gpu_proof.findings import Finding, write_page
from gpu_proof.runs import Setting, cores


def heading(name: str, setting: Setting) -> str:
    card = torch.cuda.get_device_name() if setting.device == "cuda" else "Rehearsal on the CPU"
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in ("lightning", "numpy"))
    return (
        f"# {name}\n\n{card}, {'tiny' if setting.is_small else 'full'} sizes, {cores()} cores, "
        f"torch {torch.__version__}, {versions}, kernels: {ops.build_info()['cuda']}."
    )


def main(name: str, device: str, page: str, size: str, *for_benchmark: str) -> int:
    stages: dict[str, Callable[[Setting], Iterator[Finding]]] = {
        "kernels": kernels.run_tests,
        "benchmark": partial(kernels.run_benchmark, arguments=for_benchmark),
        "quick": partial(agreement.stage, experiment="quick"),
        "turbulence": partial(agreement.stage, experiment="turbulence"),
        "identity": identity.stage,
        "resume": resume.stage,
        "probes": timing.stage,
    }
    setting = Setting(device, size == "small", WORK / "runs" / name)
    shutil.rmtree(setting.folder, ignore_errors=True)
    setting.folder.mkdir(parents=True)
    return 0 if write_page(Path(page), heading(name, setting), stages[name](setting)) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
