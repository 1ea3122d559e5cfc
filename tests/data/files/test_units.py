import warnings

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from equidyn import InputError

BOTH = ["scalar", "scalar"]


def save(values):
    np.save("a.npy", values)
    return "a.npy"


@pytest.fixture
def wide(flow):
    return flow.astype(np.float64)


def test_one_channel_of_small_changes_on_a_large_mean_is_refused_and_an_offset_saves_it(wide, frames_of):
    path = save(np.stack([wide[:, 0], 6e6 + wide[:, 1] / 1000], 1))
    with pytest.raises(
        InputError, match=r"Channel 1 of a.npy .* float32 .* data.offset to about (6000000|5999999)"
    ):
        frames_of(path, BOTH)
    assert_allclose(frames_of(path, BOTH, offset=[0, 6e6], scale=[1, 1e-3]), wide, atol=1e-5)


def test_a_slow_change_of_a_varied_field_is_refused(wide, frames_of):
    with pytest.raises(InputError, match=r"from frame to frame, and rounding to float32"):
        frames_of(save(wide[:1] + 1e-8 * wide))


def test_large_integers_and_packed_values_are_checked_too(wide, frames_of):
    packing = {"scale_factor": np.float32(1e-4), "add_offset": np.float32(1e5)}
    xr.Dataset({"p": (tuple("tcyx"), wide.astype("i2"), packing)}).to_netcdf("a.nc", engine="scipy")
    for path in ("a.nc", save(wide.astype("i8") + 2**40)):
        with pytest.raises(InputError, match="rounding to float32"):
            frames_of(path, BOTH)
    assert_allclose(frames_of("a.nc", BOTH, offset=1e5, scale=1e-4), wide, atol=1e-4)


@pytest.mark.parametrize("unit", [1e-60, 1e-46, 1e40])
def test_values_beyond_float32_are_refused_and_a_scale_saves_them(unit, wide, frames_of):
    with pytest.raises(InputError, match=r"float32.*data.scale"):
        frames_of(save(unit * wide))
    assert_array_equal(frames_of("a.npy", scale=unit), wide)


def test_a_small_loss_gets_a_warning(wide, frames_of):
    with pytest.warns(UserWarning, match="rounding to float32 changes that by [1-4]%"):
        frames_of(save(101325 + wide / 333), BOTH)


def test_ordinary_units_steady_channels_and_a_solvers_noise_pass(wide, frames_of):
    steady, constant = np.broadcast_to(wide[:1, 0] / 7, (8, 4, 5)), 1.2 + 1e-17 * wide[:, 0]
    values = np.stack([288 + wide[:, 0] / 70, 101325 + wide[:, 1] / 3, steady, constant, 0 * steady], 1)
    with warnings.catch_warnings(action="error"):
        assert_array_equal(frames_of(save(values), 5 * ["scalar"], axes="tcyx"), values.astype(np.float32))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"offset": 3}, "would shift a vector field"),
        ({"scale": 0}, "Give positive numbers"),
        ({"scale": [1, 2]}, "one for each of the 1 field"),
        ({"scale": "big"}, "Give a number"),
        ({"scale": 1e-300}, "beyond float32. Raise data.scale"),
    ],
)
def test_units_that_cannot_be_used_are_refused(settings, message, wide, frames_of):
    with pytest.raises(InputError, match=message):
        frames_of(save(wide), **settings)
