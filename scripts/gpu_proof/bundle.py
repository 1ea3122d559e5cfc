"""Fills build/gpu-wheels with what the GPU machine lacks, and checks the size of what has to be copied."""

import argparse
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from gpu_proof import ROOT, WHEELS

MOST_BYTES = 60 * 2**20

# Some of these are published only as source, so their wheels are built here.
PURE_PYTHON = ("hydra-core", "omegaconf", "antlr4-python3-runtime", "phiflow", "phiml", "submitit")
COMPILED = ("orjson",)
ON_THE_MACHINE = (
    *("torch", "lightning", "numpy", "scipy", "pandas", "matplotlib", "h5py", "xarray"),
    *("cloudpickle", "filelock", "psutil", "pyyaml", "tqdm", "jinja2", "pillow"),
    *("scikit-build-core", "nanobind", "pytest", "pytest-xdist", "hypothesis"),
)
UNUSED = ("plotly", "wandb", "zarr")
"""The dependencies of equidyn that no stage imports."""


def pip(*arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments]).returncode:
        sys.exit("pip could not make the bundle; its output is above.")


def pinned(names: tuple[str, ...]) -> list[str]:
    """At the versions of this environment, which are those that the tests ran with."""
    return [f"{name}=={metadata.version(name)}" for name in names]


def check_size(root: Path, wheels: Path, most_bytes: int = MOST_BYTES) -> str:
    """Counts the wheels and the checkout's files that git does not ignore. Exits if that is too much."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=root, text=True).split("\0")
    files = {*(root / name for name in names), *wheels.iterdir()}
    sizes = {file: file.stat().st_size for file in files if file.is_file()}
    total = f"The checkout and the wheels take {sum(sizes.values()) / 2**20:.1f} MiB"
    if sum(sizes.values()) >= most_bytes:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        sys.exit(
            f"{total}, and must stay under {most_bytes / 2**20:g}. Remove or ignore some of the largest:"
            + "".join(f"\n  {sizes[file] / 2**20:6.1f} MiB  {file.relative_to(root)}" for file in largest)
        )
    return f"{total}, of at most {most_bytes / 2**20:g}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the GPU machine's version, such as 3.12")
    parser.add_argument("--processor", required=True, help="what `uname -m` prints there")
    parser.add_argument("--also", nargs="*", default=[], help="further packages, with their requirements")
    arguments = parser.parse_args()

    shutil.rmtree(WHEELS, ignore_errors=True)  # two versions of a package would stop the installation
    pip("wheel", "--no-deps", "--wheel-dir", WHEELS, *pinned(PURE_PYTHON))
    download = ["download", "--only-binary=:all:", f"--python-version={arguments.python}", f"--dest={WHEELS}"]
    download += [f"--platform=manylinux{glibc}_{arguments.processor}" for glibc in ("_2_28", "_2_17", "2014")]
    pip(*download, "--no-deps", *pinned(COMPILED))
    if arguments.also:
        pip(*download, *arguments.also)
    print(f"{WHEELS} holds {len(list(WHEELS.iterdir()))} wheels. {check_size(ROOT, WHEELS)}")


if __name__ == "__main__":
    main()
