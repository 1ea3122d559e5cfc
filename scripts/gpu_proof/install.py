"""Builds equidyn into an environment of its own, which borrows this Python's packages and changes none."""

import hashlib
import os
import site
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from typing import IO

from gpu_proof import ROOT, WHEELS, WORK
from gpu_proof.bundle import ON_THE_MACHINE

ENVIRONMENT = WORK / "environment"
PYTHON = ENVIRONMENT / "bin" / "python"
_SOURCES = ("src/**/*.py", "csrc/**/*", "configs/**/*", "CMakeLists.txt", "pyproject.toml")


def check_packages() -> None:
    """Exits if a package that the stages need is neither installed nor in the bundle."""
    if not (wheels := list(WHEELS.glob("*.whl"))):
        sys.exit(
            "build/gpu-wheels is missing. Run 'make gpu-wheels' on a machine with a network, and copy it."
        )
    bundled = {wheel.name.partition("-")[0].lower().replace("_", "-") for wheel in wheels}
    missing = [n for n in ON_THE_MACHINE if n not in bundled and not list(metadata.distributions(name=n))]
    if missing:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Name another Python in PYTHON, "
            f'or bring them with: make gpu-wheels GPU_ALSO="{" ".join(missing)}"'
        )


def architecture(device: str) -> str:
    """What nvcc compiles for: CUDAARCHS, or this GPU, or in a rehearsal an H100. Exits if there is no GPU."""
    found = "90"
    if device == "cuda":
        # In a process of its own, so that this one holds no memory on the GPU.
        program = "import torch; print('%d%d' % torch.cuda.get_device_capability())"
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        if result.returncode:
            sys.exit(
                f"torch sees no GPU ({result.stderr.strip().splitlines()[-1]}).\nName a Python with a CUDA "
                "build of torch in PYTHON, or rehearse with: scripts/run_on_gpu.sh cpu"
            )
        found = result.stdout.strip()
    return os.environ.get("CUDAARCHS", found)


def _fingerprint(architectures: str) -> str:
    digest = hashlib.sha256(f"{sys.prefix} {sys.version} {architectures}".encode())
    files = [file for pattern in _SOURCES for file in ROOT.glob(pattern) if file.is_file()]
    for file in sorted([*files, *WHEELS.glob("*.whl")]):
        digest.update(bytes(file) + file.read_bytes())
    return digest.hexdigest()


def install(architectures: str, log: IO[str]) -> bool:
    """Does nothing if the environment is of these very sources and wheels. Returns whether it is usable."""
    stamp, fingerprint = ENVIRONMENT / "fingerprint", _fingerprint(architectures)
    if stamp.exists() and stamp.read_text() == fingerprint:
        return True
    venv.create(ENVIRONMENT, clear=True, symlinks=True)
    # Python does not read the .pth files of folders that are named in one, so an editable equidyn stays out.
    borrowed = [folder for folder in sys.path if folder.endswith("-packages")] or site.getsitepackages()
    own_site = ENVIRONMENT / sysconfig.get_path("purelib", "venv", {"base": str(ENVIRONMENT)})
    (own_site / "borrowed.pth").write_text("\n".join(borrowed) + "\n")

    pip = [str(PYTHON), "-m", "pip", "install", "--no-index", "--no-deps", "--ignore-installed"]
    build = [
        "--no-build-isolation",
        f"--config-settings=build-dir={WORK}/cmake/{architectures}",
        str(ROOT),
    ]
    variables = os.environ | {"EQUIDYN_CUDA": "ON", "CUDAARCHS": architectures}
    for arguments in (list(map(str, WHEELS.glob("*.whl"))), build):
        if subprocess.run([*pip, *arguments], env=variables, stdout=log, stderr=log).returncode:
            return False
    stamp.write_text(fingerprint)
    return True
