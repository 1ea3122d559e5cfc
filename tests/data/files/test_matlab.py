import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.io import savemat


def save_73(name, variables):
    """As MATLAB does: a header before the HDF5 content, reversed axes, and cells as references."""

    def write(group, key, value):
        if isinstance(value, dict):
            for field, part in value.items():
                write(group.require_group(key), field, part)
            return
        is_cell = value.dtype.hasobject
        if is_cell:
            for i, cell in enumerate(value):
                write(file.require_group("#refs#"), f"cell{i}", cell)
            value = np.array([[file[f"#refs#/cell{i}"].ref for i in range(len(value))]], h5py.ref_dtype)
        group[key] = np.atleast_2d(value).T
        group[key].attrs["MATLAB_class"] = np.bytes_("cell" if is_cell else "single")

    with h5py.File(name, "w", userblock_size=512) as file:
        for key, value in variables.items():
            write(file, key, value)
    with Path(name).open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.fixture(
    params=[lambda *arguments: savemat(*arguments, do_compression=True), save_73], ids=["7", "7.3"]
)
def save(request):
    return request.param


def test_both_versions_have_the_axes_that_matlab_shows(save, flow, frames_of):
    with warnings.catch_warnings(action="error"):
        save("a.mat", {"u": flow, "dt": np.array([[0.1]]), "t": np.arange(8.0)[None]})
        assert_array_equal(frames_of("a.mat"), flow)
        save("a.mat", {"run": {"u": flow.transpose(2, 3, 1, 0)}})
        assert_array_equal(frames_of("a.mat", key="run/u", axes="yxct"), flow)


def test_the_cells_of_a_cell_array_are_frames(save, flow, frames_of):
    cells = np.empty(8, object)
    cells[:] = list(flow)
    save("a.mat", {"u": cells})
    with warnings.catch_warnings(action="error"):
        assert_array_equal(frames_of("a.mat", key="u/*"), flow)


@pytest.mark.parametrize("axes", [None, "tcyx"])
def test_an_order_that_fits_only_as_h5py_shows_it_is_read_with_a_warning(axes, flow, frames_of):
    save_73("a.mat", {"u": flow.T})
    with pytest.warns(UserWarning, match="is read with t=8, c=2, y=4, x=5"):
        assert_array_equal(frames_of("a.mat", axes=axes), flow)


@pytest.mark.parametrize(("axes", "other"), [(None, "xyt"), ("tyx", "xyt"), ("txy", "yxt")])
def test_an_order_that_fits_both_ways_is_read_as_version_1_read_it_with_a_warning(
    axes, other, flow, frames_of
):
    save_73("a.mat", {"p": flow[:, 0].T})
    with pytest.warns(UserWarning, match=f"is read with t=8, .* as in data.axes={other}"):
        frames = frames_of("a.mat", ["scalar"], axes=axes)
    assert_array_equal(frames, frames_of("a.mat", ["scalar"], axes=axes, reader=1))
    assert_array_equal(frames, flow[:, :1].swapaxes(2, 3) if axes == "txy" else flow[:, :1])


def test_frames_that_fit_both_ways_get_one_warning_in_all(flow, frames_of):
    save_73("a.mat", {f"u{t}": frame.T for t, frame in enumerate(flow)})
    with pytest.warns(UserWarning, match="HDF5 tools") as caught:
        assert_array_equal(frames_of("a.mat", key="u*"), flow)
    assert len(caught) == 1


def test_a_scalar_follows_the_vector_that_fits_only_in_matlabs_order(save, flow, frames_of):
    save("a.mat", {"u": flow, "p": flow[:, 0]})
    frames = frames_of("a.mat", ["vector", "scalar"], key=["u", "p"], axes="tcyx")
    assert_array_equal(frames, flow[:, [0, 1, 0]])
