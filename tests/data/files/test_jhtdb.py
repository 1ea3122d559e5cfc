"""The database is not reached. These files have the layout that its own client writes."""

import warnings

import h5py
import numpy as np
import pytest

from equidyn import InputError
from equidyn.data import jhtdb_cutouts

TASK = {"name": "super_resolve", "inputs": ["vector"], "dimensions": 3, "frames": 3, "factor": 2}
X, Y, Z = (0.1 * np.arange(size, dtype=np.float32) for size in (10, 8, 6))


def write(path, times, name="Velocity", x=X, order=(0, 1, 2, 3)):
    """The velocity is (time + x, 2 y, -3 z), which has no divergence."""
    with h5py.File(path, "w") as file:
        file.update(xcoor=x, ycoor=Y, zcoor=Z)
        zs, ys, xs = np.meshgrid(Z, Y, x, indexing="ij")
        for time in times:
            file[f"{name}_{time:04}"] = np.stack([time + xs, 2 * ys, -3 * zs], -1).transpose(order)
            file[f"Pressure_{time:04}"] = xs[..., None]


def read(path):
    return jhtdb_cutouts(path, path, TASK, val_fraction=0.25, test_fraction=0.25, patch=None)


def test_cutouts_are_read_as_z_y_x_in_order_of_time_index(tmp_path, assert_no_leak):
    write(tmp_path / "b.h5", range(9980, 10005, 5))
    write(tmp_path / "a.h5", range(10005, 10040, 5), name="velocity")
    with warnings.catch_warnings(action="error"):
        splits = read(tmp_path)
    assert [int(fine[0, 0, 0, 0]) for _, fine in splits.train] == [9985, 9990, 9995, 10000]
    coarse, fine = splits.test[0]
    assert coarse.shape == (9, 3, 4, 5)
    np.testing.assert_allclose(fine[:, 1, 2, 3], [10030.3, 0.4, -0.3], rtol=1e-6)
    assert_no_leak(splits)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"times": range(8, 14)}, "missing between time index 6 .* and time index 8"),
        ({"times": range(6, 14)}, r"b.h5:Velocity_0006 and .*a.h5:Velocity_0006 are the same frame"),
        ({"x": X + 1}, "b.h5 and .*a.h5 cover different points"),
        ({"order": (2, 1, 0, 3)}, r"b.h5:Velocity_0007 has the shape \(10, 8, 6, 3\)"),
        ({"name": "MagneticField"}, "b.h5 is no velocity cutout"),
    ],
)
def test_cutouts_that_make_no_series_are_refused(tmp_path, second, cause):
    write(tmp_path / "a.h5", range(1, 7))
    write(tmp_path / "b.h5", **{"times": range(7, 13)} | second)
    with pytest.raises(InputError, match=cause):
        read(tmp_path)


def test_cells_that_are_no_cubes_get_a_warning(tmp_path):
    write(tmp_path / "a.h5", range(1, 13), x=2 * X)
    with pytest.warns(UserWarning, match="not cubes"):
        read(tmp_path)
