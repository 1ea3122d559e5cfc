from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from equidyn import InputError
from equidyn.data import fields


def save(content, attributes=None):
    with h5py.File("a.hdf5", "w") as file:
        for key, value in content.items():
            file[key] = value
        for key, own in (attributes or {}).items():
            file.require_group(key).attrs.update(own) if key not in file else file[key].attrs.update(own)
    return "a.hdf5"


def well(content, names=("x", "y"), **attributes):
    rest = {"dimensions/time": np.arange(8.0), "boundary_conditions/wall/mask": np.ones((5, 4), bool)}
    return save(content | rest, {"dimensions": {"spatial_dims": list(names)}, **attributes})


def test_the_fields_of_the_well_are_found_by_their_kinds(flow, frames_of):
    pressure = flow[:, :1] + 1
    content = {
        "t0_fields/pressure": pressure[None, :, 0].swapaxes(2, 3),
        "t0_fields/depth": np.ones((1, 5, 4)),
        "t1_fields/velocity": flow.transpose(0, 3, 2, 1)[None],
    }
    path = well(content, **{"t0_fields/depth": {"time_varying": False}})
    assert_array_equal(frames_of(path, ["scalar", "vector"]), np.concatenate([pressure, flow], 1))


def test_the_components_of_the_well_follow_its_spatial_dims(flow, frames_of):
    stored = flow[:, ::-1].transpose(0, 2, 3, 1)
    path = well({"t1_fields/u": stored}, ("y", "x"), **{"t1_fields/u": {"sample_varying": False}})
    assert_array_equal(frames_of(path), flow)


def test_a_curved_grid_gets_a_warning_and_a_tensor_field_is_refused(flow, frames_of):
    content = {"t1_fields/u": flow.transpose(0, 3, 2, 1)[None], "t2_fields/D": np.ones((1, 8, 5, 4, 4))}
    with pytest.warns(UserWarning, match="has a spherical grid"):
        path = well(content, ("phi", "theta"), **{"/": {"grid_type": "spherical"}})
        assert_array_equal(frames_of(path), flow)
    with pytest.raises(InputError, match="D is a tensor field"):
        frames_of(well(content), ["vector", "vector"], key="t2_fields/D")


def test_compressible_flow_of_pdebench_has_x_first_in_3d(frames_of):
    flow = np.random.default_rng(0).normal(size=(8, 5, 3, 3, 3)).astype(np.float32)
    names = ["Vx", "Vy", "Vz", "density", "pressure"]
    content = {name: flow[None, :, i].swapaxes(2, 4) for i, name in enumerate(names)}
    path = save(
        content | {f"{x}-coordinate": np.arange(3.0) for x in "xyz"} | {"t-coordinate": np.arange(9.0)}
    )
    assert_array_equal(frames_of(path, dimensions=3), flow[:, :3])
    assert_array_equal(frames_of(path, ["vector", "scalar", "scalar"], 3, key=names), flow)
    with pytest.raises(InputError, match=r"Name the fields with data.key"):
        frames_of(path, ["vector", "scalar"], 3)


def test_incompressible_flow_of_pdebench_has_x_first(flow, frames_of):
    velocity = flow.transpose(0, 3, 2, 1)[None]
    content = {"velocity": velocity, "particles": velocity[..., :1], "force": velocity[:, 0]}
    assert_array_equal(frames_of(save(content | {"t": np.arange(8.0)[None]})), flow)


@pytest.mark.parametrize("order", [(0, 3, 2, 1), (0, 2, 3, 1)])
def test_each_seed_of_pdebench_is_a_simulation(order, flow):
    content = {}
    for seed in range(3):
        grid = {f"000{seed}/grid/{x}": np.arange(size) for x, size in zip("tyx", (8, 4, 5), strict=True)}
        content |= grid | {f"000{seed}/data": flow.transpose(order) + seed}
    task = {"name": "forecast", "inputs": ["scalar", "scalar"]}
    splits = fields(Path(), save(content), task, split="simulation", val_fraction=0.3, test_fraction=0.3)
    for seed, part in enumerate((splits.train, splits.val, splits.test)):
        assert_array_equal(part[0][0], flow[0] + seed)
