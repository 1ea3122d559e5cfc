"""Fetching one file whose checksum is known."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from tqdm import tqdm

from equidyn.files import replacing


def download(url: str, path: Path, md5: str) -> None:
    """Save `url` as `path`, whole or not at all. Every failure is an OSError."""
    content = bytearray()
    try:
        with (
            urllib.request.urlopen(url, timeout=15) as response,
            tqdm(desc=path.name, total=response.length, unit="B", unit_scale=True, mininterval=1) as bar,
        ):
            while chunk := response.read(2**16):
                content += chunk
                bar.update(len(chunk))
    except (http.client.HTTPException, ValueError) as error:
        raise OSError(str(error)) from None
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise OSError("what arrived has the wrong checksum")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_bytes(content)
