"""Writing simulations and downloads into `data_dir` once, safely for any number of jobs at a time."""

import glob
import http.client
import sys
import urllib.request
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor
from tqdm import tqdm

from equidyn.errors import InputError
from equidyn.files import replacing


def write_once(path: Path, write: Callable[[Path], object]) -> Path:
    """`path`, which `write` fills by way of a scratch file if it is absent.

    One process writes while the others wait. The system frees the lock of one that dies, and the next
    starts again. A file that is there takes no lock, so a full cache may be read-only.
    """
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock"))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            print(f"Waiting for another process to make {path}", file=sys.stderr)
            held = lock.acquire()
        with held:
            if not path.exists():  # or the process before this one made it
                for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
                    leftover.unlink(missing_ok=True)
                with replacing(path) as scratch:
                    write(scratch)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Choose another data_dir."
        ) from None
    return path


def cached_velocity(path: Path, shape: tuple[int, ...], simulate: Callable[[], Mapping[str, Any]]) -> Tensor:
    """The array "velocity" of an .npz file, which holds the results of `simulate`."""

    def write(scratch: Path) -> None:
        with scratch.open("wb") as file:  # first, so that a folder that cannot be written costs no simulation
            np.savez(file, **simulate())

    write_once(path, write)
    try:
        with zipfile.ZipFile(path) as archive, archive.open("velocity.npy") as member:  # checks the CRC
            array = np.lib.format.read_array(member, allow_pickle=False)
        if array.shape != shape or not np.isfinite(array).all():
            raise ValueError(f"it holds no finite array of the right shape, but {array.shape}")
    except Exception as error:  # zipfile and NumPy have many types for a broken file
        raise InputError(f"{path} is damaged ({error}). Delete it, and it will be simulated again.") from None
    return torch.from_numpy(array.astype(np.float32, copy=False))


def download(url: str, path: Path, check: Callable[[Path], None], fix: str) -> Path:
    """Save `url` as `path` unless that exists. `check` raises ValueError for the wrong content."""

    def fetch(scratch: Path) -> None:
        try:
            with urllib.request.urlopen(url, timeout=15) as response, scratch.open("wb") as file:
                size = response.length
                with tqdm(desc=path.name, total=size, unit="B", unit_scale=True, mininterval=1) as bar:
                    while chunk := response.read(2**16):
                        bar.update(file.write(chunk))
                if size is not None and file.tell() != size:
                    raise ValueError(f"only {file.tell():,} of {size:,} bytes arrived")
            check(scratch)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise InputError(f"{path} is missing, and downloading {url} failed: {error}.\n{fix}") from None

    return write_once(path, fetch)
