"""Compiles the CUDA kernels for sm_80 and sm_90, and looks for atomics in their PTX. Needs no GPU."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ARCHITECTURES = (80, 90)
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


def compile_to_ptx(nvcc: str, source: Path) -> dict[int, str]:
    """Compiles all the way to an object file, and returns the PTX made on the way, by architecture."""
    flags = ["-std=c++17", "-O3", "--fmad=false", "-Werror=all-warnings", "--threads=0"]
    flags += [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in ARCHITECTURES]
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run([nvcc, *flags, "--keep", "-c", source], cwd=folder).returncode != 0:
            sys.exit(f"nvcc could not compile {source}.")
        return {sm: Path(folder, f"{source.stem}.compute_{sm}.ptx").read_text() for sm in ARCHITECTURES}


def main() -> None:
    nvcc = find_nvcc()
    with tempfile.TemporaryDirectory() as folder:
        control = Path(folder) / "control.cu"
        control.write_text(KERNEL_WITH_AN_ATOMIC)
        listings = compile_to_ptx(nvcc, control).values()
    if not all(pattern.search(ptx) for pattern in FORBIDDEN.values() for ptx in listings):
        sys.exit("The search missed the atomic in a control kernel. Update it for this nvcc's PTX.")

    for source in sorted((ROOT / "csrc" / "cuda").glob("*.cu")):
        for sm, ptx in compile_to_ptx(nvcc, source).items():
            what = f"{source.name} for sm_{sm}"
            if atomics := sorted(set(FORBIDDEN.get(source.name, ANY_ATOMIC).findall(ptx))):
                sys.exit(f"{what}: the PTX holds {', '.join(atomics)}. Give each sum to one thread instead.")
            if not (kernels := ptx.count(".entry ")):
                sys.exit(f"{what}: the PTX holds no kernel.")
            print(f"{what}: {kernels} kernels compiled, no forbidden atomics")


if __name__ == "__main__":
    main()
