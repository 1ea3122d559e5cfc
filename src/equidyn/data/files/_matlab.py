"""MATLAB's files up to version 7, which are read whole. Those of version 7.3 are HDF5."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from equidyn.data.files._array import Array, Arrays
from equidyn.memory import check_fits


def in_matlab5(path: Path) -> Arrays:
    """The fields of structs, and the cells of cell arrays from 0 on, are joined to their keys by `/`."""
    from scipy.io import loadmat

    check_fits(path.stat().st_size, f"Reading {path} at once", "Save it again with save(..., '-v7.3').")
    with path.open("rb") as stream:
        variables = loadmat(stream)
    return {
        key: Array(values.shape, values.dtype, values.__getitem__)
        for name, content in variables.items()
        if not name.startswith("__")
        for key, values in _arrays(name, content)
    }


def _arrays(key: str, content: object) -> Iterator[tuple[str, NDArray[Any]]]:
    if not isinstance(content, np.ndarray):  # a sparse matrix
        return
    if content.dtype.names:
        for i, struct in enumerate(content.ravel("F")):
            for field in content.dtype.names:
                yield from _arrays(
                    f"{key}/{i}/{field}" if content.size > 1 else f"{key}/{field}", struct[field]
                )
    elif content.dtype.hasobject:
        for i, cell in enumerate(content.ravel("F")):
            yield from _arrays(f"{key}/{i}", cell)
    else:
        yield key, content
