"""Compiles the CUDA kernels for sm_80 and sm_90, and fails if their PTX holds an atomic. Needs no GPU."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ARCHITECTURES = ("sm_80", "sm_90")
NVCC_WHEELS = "cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]==13.0.*"

# Integer atomics count too, since a loop around compare-and-swap is a floating-point atomic in disguise.
ATOMIC = re.compile(r"\b(?:atom|red)\.[\w.:]+")
KERNEL_WITH_AN_ATOMIC = "__global__ void add(float* sum) { atomicAdd(sum, 1.0f); }\n"


def find_nvcc() -> str:
    if installed := os.environ.get("CUDACXX") or shutil.which("nvcc"):
        return installed
    folder = ROOT / "build" / "nvcc"
    nvcc = folder / "nvidia" / "cu13" / "bin" / "nvcc"
    if not nvcc.exists():
        print(f"There is no nvcc on the PATH. Installing NVIDIA's wheels of it into {folder}.", flush=True)
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, NVCC_WHEELS])
    if not nvcc.exists():
        sys.exit("That failed. Install the CUDA toolkit, and put nvcc on the PATH or name it in CUDACXX.")
    return str(nvcc)


def compile_to_ptx(nvcc: str, source: Path, architecture: str) -> str:
    """Compiles all the way to an object file, and returns the PTX made on the way."""
    flags = ["-std=c++17", "-O3", "--fmad=false", "-Werror=all-warnings", f"-arch={architecture}"]
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run([nvcc, *flags, "--keep", "-c", source], cwd=folder).returncode != 0:
            sys.exit(f"nvcc could not compile {source} for {architecture}.")
        (ptx,) = Path(folder).glob("*.ptx")
        return ptx.read_text()


def main() -> None:
    nvcc = find_nvcc()
    with tempfile.TemporaryDirectory() as folder:
        control = Path(folder) / "control.cu"
        control.write_text(KERNEL_WITH_AN_ATOMIC)
        if not ATOMIC.search(compile_to_ptx(nvcc, control, ARCHITECTURES[0])):
            sys.exit("The search missed the atomic in a control kernel. Update ATOMIC for this nvcc's PTX.")

    source = ROOT / "csrc" / "cuda" / "launch.cu"
    with ThreadPoolExecutor() as pool:
        listings = list(
            pool.map(lambda architecture: compile_to_ptx(nvcc, source, architecture), ARCHITECTURES)
        )
    for architecture, ptx in zip(ARCHITECTURES, listings, strict=True):
        if atomics := sorted(set(ATOMIC.findall(ptx))):
            sys.exit(
                f"{architecture}: the PTX holds {', '.join(atomics)}. Give each sum to one thread instead."
            )
        if not (kernels := ptx.count(".entry ")):
            sys.exit(f"{architecture}: the PTX holds no kernel.")
        print(f"{architecture}: {kernels} kernels compiled, no atomics")


if __name__ == "__main__":
    main()
