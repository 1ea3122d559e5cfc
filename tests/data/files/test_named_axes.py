import warnings
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from equidyn import InputError
from equidyn.data import fields

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

WRITERS = {
    "a.nc": lambda data: data.to_netcdf("a.nc", engine="netcdf4"),
    "a.cdf": lambda data: data.to_netcdf("a.cdf", engine="netcdf4", format="NETCDF3_CLASSIC"),
    "a.nc4": lambda data: data.to_netcdf("a.nc4", engine="netcdf4", format="NETCDF4_CLASSIC"),
    "2.zarr": lambda data: data.to_zarr("2.zarr", zarr_format=2),
    "3.zarr": lambda data: data.to_zarr("3.zarr", zarr_format=3),
}


def labelled(values, labels, name="a.h5"):
    with h5py.File(name, "w") as file:
        for dimension, label in zip(file.create_dataset("u", data=values).dims, labels, strict=True):
            dimension.label = label
    return name


def components(flow, dims=("time", "y", "x"), **coordinates):
    return xr.Dataset({"u": (dims, flow[:, 0]), "v": (dims, flow[:, 1])}, coordinates)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_that_names_its_axes_is_read_by_them(name, flow, frames_of):
    data = xr.Dataset(
        {"u": (("lon", "component", "lat", "valid_time"), flow.transpose(3, 1, 2, 0))},
        {"area": (("lat", "lon"), np.ones((4, 5))), "lat": np.arange(4.0)},
    )
    WRITERS[name](data)
    assert_array_equal(frames_of(name), flow)


def test_any_order_of_named_axes_gives_the_same_frames_in_3d(frames_of):
    flow = np.random.default_rng(0).normal(size=(8, 3, 3, 3, 3)).astype(np.float32)

    @settings(max_examples=15)
    @given(st.permutations(range(5)))
    def check(order):
        path = labelled(flow.transpose(order), [["t", "channel", "z", "y", "x"][i] for i in order])
        assert_array_equal(frames_of(path, dimensions=3), flow)

    check()


@pytest.mark.parametrize(
    "labels", [("", "", "x", "y"), ("Time", "uv", "west_east", "south_north"), ("step", "", "nx", "")]
)
def test_axes_without_a_known_name_take_the_places_that_are_left(labels, flow, frames_of):
    assert_array_equal(frames_of(labelled(flow.swapaxes(2, 3), labels)), flow)


def test_the_attributes_of_a_coordinate_name_its_axis(flow, frames_of):
    data = components(
        flow.transpose(3, 1, 0, 2),
        ("a", "b", "d"),
        a=("a", np.arange(5), {"axis": "X"}),
        b=("b", np.arange(8), {"units": "hours since 2000-01-01"}),
        d=("d", np.arange(4), {"units": "degrees_north"}),
    )
    data.to_netcdf("a.nc", engine="netcdf4")
    assert_array_equal(frames_of("a.nc", key=["u", "v"]), flow)


@pytest.mark.parametrize(("name", "labels"), [("a.nc", ["p", "v", "u"]), ("2.zarr", ["rho", "Vy", "Vx"])])
def test_components_that_are_named_out_of_order_are_refused(name, labels, flow, frames_of):
    WRITERS[name](xr.Dataset({"u": (tuple("tcyx"), flow[:, [0, 1, 0]])}, {"c": labels}))
    with pytest.raises(InputError, match=r"Set 'data.channels=\[0,2,1\]'"):
        frames_of(name, ["scalar", "vector"])
    assert_array_equal(frames_of(name, ["scalar", "vector"], channels=[0, 2, 1]), flow[:, [0, 0, 1]])


@pytest.mark.parametrize("coordinate", ["c", "name"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_scalar_is_not_taken_for_a_component_in_any_format(name, coordinate, flow, frames_of):
    labels = {coordinate: ("c", np.array(["rho", "u", "v"], object))}
    WRITERS[name](xr.Dataset({"a": (tuple("tcyx"), flow[:, [1, 0, 1]])}, labels))
    with pytest.raises(InputError, match=r"channels rho, u, v.*data.channels=\[1,2,0\]"):
        frames_of(name, ["vector", "scalar"])
    with pytest.warns(UserWarning, match=r"channels rho, u\..*data.channels=\[1,2\]"):
        frames_of(name, channels=[0, 1])
    with warnings.catch_warnings(action="error"):
        assert_array_equal(frames_of(name, channels=[1, 2]), flow)


@pytest.mark.parametrize(
    "keys", ["u v", "u w", "U10 V10", "uwnd vwnd", "velx vely", "x_velocity y_velocity", "eastward northward"]
)
def test_keys_that_list_components_out_of_order_are_refused(keys, flow, frames_of):
    x, y = keys.split()
    components(flow).rename(u=x, v=y).to_netcdf("a.nc", engine="scipy")
    with pytest.raises(InputError, match=rf"data.key=\[{x},{y}\]"):
        frames_of("a.nc", key=[y, x])
    with warnings.catch_warnings(action="error"):
        assert_array_equal(frames_of("a.nc", key=[x, y]), flow)
        assert_array_equal(frames_of("a.nc", ["scalar", "scalar"], key=[y, x]), flow[:, ::-1])
        assert_array_equal(frames_of("a.nc", key=[y, x], reader=1), flow[:, ::-1])


def test_swapped_keys_get_only_a_warning_where_the_axes_may_be_swapped_too(flow, frames_of):
    np.savez("a.npz", u=flow[:, 0], v=flow[:, 1])
    with pytest.warns(UserWarning, match=r"data.key=\[u,v\]"):
        assert_array_equal(frames_of("a.npz", key=["v", "u"]), flow[:, ::-1])


@pytest.mark.parametrize(
    "names", ["xF yF", "xq yh", "XG y", "xgrid ygrid", "posX posY", "nlon nlat", "x1 x2", "x0 x1", "xh zh"]
)
def test_spatial_axes_are_known_by_a_pair_of_names(names, flow, frames_of):
    assert_array_equal(frames_of(labelled(flow.swapaxes(2, 3), ["year", "xy", *names.split()])), flow)


@pytest.mark.parametrize("name", WRITERS)
def test_an_auxiliary_coordinate_names_its_axis_and_tells_its_direction(name, flow, frames_of):
    data = components(flow[:, :, ::-1].swapaxes(2, 3), ("time", "i", "j"), j=np.arange(4))
    mesh = np.repeat(np.arange(1.0, 6)[:, None], 4, 1)
    WRITERS[name](data.assign_coords(lat=("j", np.linspace(60, 50, 4)), lon=(("i", "j"), mesh)))
    assert_array_equal(frames_of(name, key=["u", "v"]), flow)


def test_a_single_level_and_a_vertical_plane_are_2d(flow, frames_of):
    assert_array_equal(frames_of(labelled(flow[:, :, None], ("t", "c", "depth", "y", "x"))), flow)
    assert_array_equal(frames_of(labelled(flow.swapaxes(2, 3), "tcxz")), flow)


def test_two_levels_of_a_scalar_are_not_taken_for_a_vector(flow, frames_of):
    with pytest.raises(InputError, match=r"along \(time, level, y, x\), which is no usual layout"):
        frames_of(labelled(flow, ("time", "level", "y", "x")))


def test_an_axis_of_examples_is_not_taken_for_time(flow, frames_of):
    with pytest.raises(InputError, match=r"none of time.*data.axes=tcyx"):
        frames_of(labelled(flow, ("sample", "c", "y", "x")))


def test_data_axes_overrules_the_names_with_a_warning(flow, frames_of):
    path = labelled(flow, "tcxy")
    with pytest.warns(UserWarning, match=r"names its axes \(t, c, x, y\), and is read as data.axes=tcyx"):
        assert_array_equal(frames_of(path, axes="tcyx"), flow)
    with warnings.catch_warnings(action="error"):
        frames_of(path, axes="tcxy")


def test_channels_are_chosen_without_data_axes_only_where_axes_have_names(flow, frames_of):
    assert_array_equal(frames_of(labelled(flow[:, [1, 1, 0]], "tcyx"), channels=[2, 0]), flow)
    np.save("a.npy", flow)
    with pytest.raises(InputError, match=r"To use data.channels, set data.axes"):
        frames_of("a.npy", channels=[1, 0])


@pytest.mark.filterwarnings("ignore:The frames of")
def test_falling_coordinates_are_read_backwards_even_patch_by_patch(flow, frames_of, lazy):
    data = components(flow, time=np.arange(8), y=np.arange(4), x=np.arange(5))
    data.isel(y=slice(None, None, -1), time=slice(None, None, -1)).to_netcdf("a.nc", engine="netcdf4")
    assert_array_equal(frames_of("a.nc", key=["u", "v"]), flow)
    splits = fields(Path(), "a.nc", {"name": "forecast", "inputs": ["vector"]}, key=["u", "v"], patch=3)
    assert_array_equal(splits.train[1][0], flow[1, :, :3, :3])
    with pytest.warns(UserWarning, match="fall along t and y"):
        frames_of("a.nc", key=["u", "v"], axes="tyx")


def test_files_of_one_time_each_are_frames_and_a_gap_in_time_gets_a_warning(flow, frames_of):
    Path("flow").mkdir()
    for t in range(8):
        components(flow[t : t + 1], time=[t + (t > 4)]).to_netcdf(f"flow/{t}.nc", engine="scipy")
    components(flow, time=[0, 1, 2, 3, 4, 6, 7, 8]).to_netcdf("a.nc", engine="netcdf4")
    for path in ("flow", "a.nc"):
        with pytest.warns(UserWarning, match="1 to 2 apart in time"):
            assert_array_equal(frames_of(path, key=["u", "v"]), flow)


def file_a_step(flow, hours, names, suffix="nc", is_scalar=True):
    """xarray stores each time as 0 days since itself."""
    times = np.datetime64("2020-01-30T00", "ns") + np.array(hours, "timedelta64[h]")
    data = components(flow, time=times)
    Path("flow").mkdir()
    for t, name in enumerate(names):
        frame, path = data.isel(time=t if is_scalar else [t]), f"flow/{name}.{suffix}"
        frame.to_zarr(path) if suffix == "zarr" else frame.to_netcdf(path, engine="netcdf4")
    return "flow"


@pytest.mark.parametrize(("suffix", "is_scalar"), [("nc", True), ("nc", False), ("zarr", True)])
def test_a_gap_is_noticed_where_each_file_counts_time_from_its_own_date(suffix, is_scalar, flow, frames_of):
    path = file_a_step(flow, [0, 6, 12, 18, 24, 48, 54, 60], range(8), suffix, is_scalar)
    with pytest.warns(UserWarning, match="0.25 to 1 apart in time"):
        assert_array_equal(frames_of(path, key=["u", "v"]), flow)


@pytest.mark.parametrize("names", [range(8, 0, -1), ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug"]])
def test_evenly_spaced_times_order_the_frames_whatever_their_names(names, flow, frames_of):
    path = file_a_step(flow, range(8), names)
    with warnings.catch_warnings(action="error"):
        assert_array_equal(frames_of(path, key=["u", "v"]), flow)


def test_uneven_times_that_fall_are_read_forwards_and_version_1_goes_by_the_names(flow, frames_of):
    path = file_a_step(flow, [0, 1, 2, 3, 4, 5, 6, 24], range(8, 0, -1))
    with pytest.warns(UserWarning, match="apart in time"):
        assert_array_equal(frames_of(path, key=["u", "v"]), flow)
    assert_array_equal(frames_of(path, key=["u", "v"], reader=1), flow[::-1])


@pytest.mark.parametrize("longer", ["time", "other"])
def test_a_variable_that_is_shorter_than_its_unlimited_dimension_is_refused(longer, flow, frames_of):
    with netCDF4.Dataset("a.nc", "w") as file:
        for name, size in {"time": None, "c": 2, "y": 4, "x": 5}.items():
            file.createDimension(name, size)
        file.createVariable(longer, "f8", ("time",))[:] = np.arange(10)
        file.createVariable("u", "f4", ("time", "c", "y", "x"))[:8] = flow
    with pytest.raises(InputError, match="only 8 of the 10 records along time"):
        frames_of("a.nc")
    assert_array_equal(frames_of("a.nc", reader=1), flow)


def test_a_zarr_variable_that_was_left_out_of_an_append_is_refused(flow, frames_of):
    components(flow, time=np.arange(8)).to_zarr("a.zarr")
    components(flow, time=np.arange(8, 16))[["u"]].to_zarr("a.zarr", append_dim="time")
    with pytest.raises(InputError, match="v is missing a part: only 8 of the 16 records"):
        frames_of("a.zarr", ["scalar"], key="v")


def test_times_in_units_that_cannot_be_compared_get_a_warning(flow, frames_of):
    Path("flow").mkdir()
    for t in range(8):
        time = ((), float(t), {"units": "days since 2020-01-01" if t % 2 else "turnovers"})
        components(flow[t : t + 1]).isel(time=0).assign_coords(time=time).to_netcdf(f"flow/{t}.nc")
    with pytest.warns(UserWarning, match="units that cannot be compared"):
        assert_array_equal(frames_of("flow", key=["u", "v"]), flow)
