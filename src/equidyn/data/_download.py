"""Fetching one file into the cache."""

import http.client
import urllib.request
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from equidyn.data._cache import made_once
from equidyn.errors import InputError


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

    return made_once(path, fetch)
