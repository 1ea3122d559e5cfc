import sys
from pathlib import Path

import h5py
import pytest
from numpy.testing import assert_array_equal

from equidyn import InputError


def save(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    with h5py.File(name, "w") as file:
        for key, value in content.items():
            file[key] = value
    return name


def linked_steps(flow):
    """A file a step, and one that links to them all, in another folder than the working one."""
    for t, frame in enumerate(flow):
        save(f"run/{t}.h5", {"step/u": frame})
    return save("run/all.h5", {f"t{t}": h5py.ExternalLink(f"{t}.h5", "step") for t in range(len(flow))})


def virtual(flow, mapped=8, name="run/all.h5"):
    layout = h5py.VirtualLayout(flow.shape, "f4")
    for t in range(mapped):
        save(f"run/{t}.h5", {"u": flow[t]})
        layout[t] = h5py.VirtualSource(f"{t}.h5", "u", flow.shape[1:])
    with h5py.File(name, "w") as file:
        file.create_virtual_dataset("u", layout)
    return name


def test_external_links_to_groups_are_followed(flow, frames_of):
    assert_array_equal(frames_of(linked_steps(flow), key="t*/u"), flow)


def test_a_soft_link_is_a_key_and_no_second_array_even_in_a_circle(flow, frames_of):
    links = {
        "latest": h5py.SoftLink("/runs/1"),
        "runs/2": h5py.SoftLink("/runs/1"),
        "runs/up": h5py.SoftLink("/"),
    }
    path = save("a.h5", {"runs/1/u": flow, "gone": h5py.SoftLink("/nowhere"), **links})
    for key in (None, "latest/u", "runs/*/u"):
        assert_array_equal(frames_of(path, key=key), flow)


@pytest.mark.parametrize("step", [0, 7])
def test_a_broken_link_at_the_end_of_a_series_is_not_passed_over(step, flow, frames_of):
    path = linked_steps(flow)
    Path(f"run/{step}.h5").unlink()
    with pytest.raises(InputError, match=rf"all.h5:t{step} is a link to {step}.h5:step, which is missing"):
        frames_of(path, key="t*/u")


@pytest.mark.parametrize("key", [None, "u"])
@pytest.mark.parametrize("target", ["/old", "/u"])
def test_a_broken_soft_link_is_named(key, target, frames_of):
    with pytest.raises(InputError, match=rf"a.h5:u is a link to {target}, which is missing"):
        frames_of(save("a.h5", {"u": h5py.SoftLink(target), "t": [0, 1]}), key=key)


def test_a_virtual_data_set_is_read_from_its_sources(flow, frames_of):
    assert_array_equal(frames_of(virtual(flow)), flow)


def unwritten(name, shape):
    with h5py.File(name, "w") as file:
        file.create_dataset("u", shape, "f4")
    return name


def packed(name):
    with h5py.File(name, "a") as file:
        file["u"].attrs["scale_factor"] = 0.5


def masked(name, value):
    with h5py.File(name, "a") as file:
        file["u"].attrs["_FillValue"] = value


DAMAGES = {
    r"index \[., ., ., .\], or a fill value": lambda flow: masked("run/3.h5", flow[3, 0, 0, 0]),
    r"source 3.h5:u is missing\. Put": lambda flow: Path("run/3.h5").unlink(),
    r"source 3.h5:u is missing from its file": lambda flow: save("run/3.h5", {"v": flow[3]}),
    r"source 3.h5:u is missing a part": lambda flow: save("run/3.h5", {"u": flow[3, :1]}),
    r"source 3.h5:u is missing its values": lambda flow: unwritten("run/3.h5", flow.shape[1:]),
    r"source 3.h5:u has a scale_factor of its own": lambda flow: packed("run/3.h5"),
    r"a source is missing for 40 of its values": lambda flow: virtual(flow, mapped=7),
    r"all.h5:u is missing its values, which were never written": lambda flow: unwritten(
        "run/all.h5", flow.shape
    ),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_part_for_which_hdf5_would_give_wrong_values_is_named(message, flow, frames_of):
    path = virtual(flow)
    DAMAGES[message](flow)
    with pytest.raises(InputError, match=message):
        frames_of(path)


@pytest.mark.parametrize(("number", "name"), [(32008, r"Bitshuffle \(32008\)"), (40000, r".*\(40000\)")])
def test_a_missing_compression_filter_is_named(number, name, flow, frames_of, monkeypatch):
    if h5py.h5z.filter_avail(number):
        pytest.skip("this HDF5 has the filter")
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with h5py.File("a.h5", "w") as file:
        options = {"chunks": flow.shape, "compression": number, "allow_unknown_filter": True}
        file.create_dataset("u", flow.shape, "f4", **options).id.write_direct_chunk((0, 0, 0, 0), b"packed")
    with pytest.raises(InputError, match=rf"a.h5:u needs the compression filter {name}.*install hdf5plugin"):
        frames_of("a.h5")
