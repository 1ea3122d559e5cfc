"""Compiles the CUDA kernels for sm_80 and sm_90, and looks for atomics in their PTX. Needs no GPU."""

import itertools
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

# Our own kernels may have no atomic at all. CUB's sort may count in integers, which is exact in any order.
# A loop around compare-and-swap or exchange is a floating-point atomic in disguise.
ANY_ATOMIC = re.compile(r"\b(?:atom|red)\.[\w.:]+")
INEXACT_ATOMIC = re.compile(r"\b(?:atom|red)\.[\w.:]*\b(?:b?f\d\d(?:x2)?|cas|exch)\b[\w.:]*")
FORBIDDEN = {"launch.cu": ANY_ATOMIC, "sort.cu": INEXACT_ATOMIC}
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
        ptx = compile_to_ptx(nvcc, control, ARCHITECTURES[0])
    if not all(pattern.search(ptx) for pattern in FORBIDDEN.values()):
        sys.exit("The search missed the atomic in a control kernel. Update it for this nvcc's PTX.")

    jobs = list(itertools.product(sorted((ROOT / "csrc" / "cuda").glob("*.cu")), ARCHITECTURES))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        listings = list(pool.map(lambda job: compile_to_ptx(nvcc, *job), jobs))
    for (source, architecture), ptx in zip(jobs, listings, strict=True):
        what = f"{source.name} for {architecture}"
        if atomics := sorted(set(FORBIDDEN.get(source.name, ANY_ATOMIC).findall(ptx))):
            sys.exit(f"{what}: the PTX holds {', '.join(atomics)}. Give each sum to one thread instead.")
        if not (kernels := ptx.count(".entry ")):
            sys.exit(f"{what}: the PTX holds no kernel.")
        print(f"{what}: {kernels} kernels compiled, no forbidden atomics")


if __name__ == "__main__":
    main()
