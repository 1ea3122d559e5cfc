import gc

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from equidyn import InputError

FORMATS = ["NETCDF3_64BIT_OFFSET", "NETCDF4"]


def write(stored, format, written=8, fill=None, **attributes):
    """The first `written` frames, as they are, by the netCDF library."""
    with netCDF4.Dataset("a.nc", "w", format=format) as file:
        for name, size in zip("tcyx", stored.shape, strict=True):
            file.createDimension(name, size)
        variable = file.createVariable("u", stored.dtype, tuple("tcyx"), fill_value=fill)
        variable.setncatts(attributes)
        variable.set_auto_maskandscale(False)
        variable[:written] = stored[:written]
    return "a.nc"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [1, 2])
def test_unsigned_and_packed_values_are_those_of_the_netcdf_library(format, size, flow, frames_of):
    counts = ((flow + 120) * 256 ** (size - 1)).astype(f"u{size}")
    path = write(
        counts.view(f"i{size}"), format, fill=-1, _Unsigned="true", scale_factor=0.5, add_offset=-3.0
    )
    assert_array_equal(frames_of(path), 0.5 * counts - 3)
    with netCDF4.Dataset(path) as file:
        assert_array_equal(frames_of(path), file["u"][:])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["i2", "i4", "f4", "f8"])
def test_frames_left_at_the_default_fill_value_are_refused(format, dtype, flow, frames_of):
    with pytest.raises(InputError, match=r"index \[7, 0, 0, 0\], or a fill value"):
        frames_of(write(flow.astype(dtype), format, written=7, scale_factor=0.1))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "value", "declared"),
    [
        ("i2", -1, {"fill": -1, "_Unsigned": "true"}),
        ("i2", -2, {"missing_value": np.int16(-2), "_Unsigned": "true"}),
        ("f4", 1e20, {"missing_value": 1e20}),  # a double, which no float equals
        ("f4", -999, {"fill": 1e20, "missing_value": [-888.0, -999.0]}),
    ],
)
@pytest.mark.filterwarnings("ignore:WARNING")
def test_a_declared_fill_value_is_refused_in_any_type(format, dtype, value, declared, flow, frames_of):
    stored = (flow + 100).astype(dtype)
    assert_array_equal(frames_of(write(stored, format, **declared)), stored)
    stored[3, 1, 2, 4] = value
    with pytest.raises(InputError, match=r"index \[3, 1, 2, 4\], or a fill value"):
        frames_of(write(stored, format, **declared))


def test_values_that_only_look_like_a_default_fill_are_data(flow, frames_of):
    stored = flow.astype("i2")
    stored[0, 0, 0, :2] = -32767, 255
    assert_array_equal(frames_of(write(stored, "NETCDF4", fill=-32768)), stored)
    assert_array_equal(frames_of(write(stored.astype("u1"), "NETCDF4")), stored.astype("u1"))
    with h5py.File("plain.h5", "w") as file:
        file["u"] = stored
    assert_array_equal(frames_of("plain.h5"), stored)


def test_the_fill_value_of_a_plain_hdf5_array_is_refused(flow, frames_of):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("u", flow.shape, "f4", fillvalue=-9999)[:7] = flow[:7]
    with pytest.raises(InputError, match=r"index \[7, 0, 0, 0\], or a fill value"):
        frames_of("a.h5")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("encoding", [{"dtype": "i2", "scale_factor": 0.25, "add_offset": 1.0}, {}])
def test_zarr_is_decoded_as_xarray_encoded_it(version, encoding, flow, frames_of):
    def save():
        options = {"zarr_format": version, "consolidated": False, "mode": "w"}
        data = xr.Dataset({"u": (tuple("tcyx"), flow)})
        data.to_zarr("a.zarr", encoding={"u": {"_FillValue": -9999, **encoding}}, **options)
        return "a.zarr"

    assert_array_equal(frames_of(save()), flow)
    flow[3, 1, 2, 4] = np.nan
    with pytest.raises(InputError, match=r"index \[3, 1, 2, 4\], or a fill value"):
        frames_of(save())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("ignore:Cannot close a netcdf_file")
def test_a_truncated_netcdf_file_is_refused(format, flow, frames_of, tmp_path):
    path = tmp_path / write(flow, format)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"a.nc is truncated"):
        frames_of(path)
    gc.collect()  # SciPy warns when its half-opened file is freed, which must not be in another test


def test_cdf5_is_named_with_its_conversion(flow, frames_of):
    with pytest.raises(InputError, match=r"CDF-5.*nccopy"):
        frames_of(write(flow, "NETCDF3_64BIT_DATA"))
