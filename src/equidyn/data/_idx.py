"""The IDX file format of MNIST."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from equidyn.errors import InputError


def read_idx(path: Path, ndim: int) -> Tensor:
    """The unsigned bytes of an IDX file with `ndim` axes. Its content says whether it is gzipped."""

    def damaged(cause: object) -> InputError:
        return InputError(f"{path} is damaged: {cause}. Replace it with a good copy.")

    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise damaged(error) from None
    header = 4 + 4 * ndim
    if len(content) < header or content[:4] != bytes([0, 0, 8, ndim]):
        raise damaged(f"it does not start as an IDX file of {ndim}-dimensional unsigned bytes")
    shape = struct.unpack(f">{ndim}I", content[4:header])
    if len(content) - header != math.prod(shape):
        raise damaged(f"its header promises {math.prod(shape)} values, and it has {len(content) - header}")
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).reshape(shape).copy())
