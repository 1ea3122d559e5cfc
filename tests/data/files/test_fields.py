import os
import pickle
import sys
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from equidyn import FieldType, InputError
from equidyn.data import fields

TASK = {"name": "forecast", "inputs": ["vector", "scalar"], "frames": 2}
# Exact in every precision down to bfloat16, and of another size along each axis.
CLEAN = np.random.default_rng(0).integers(-128, 128, (14, 3, 6, 8)).astype(np.float32) / 8
LAST = CLEAN.transpose(0, 2, 3, 1)


@pytest.fixture(params=["in memory", "lazy"])
def either_way(request):
    if request.param == "lazy":
        request.getfixturevalue("lazy")


def read(path, task=None, **settings):
    return fields(Path("cache"), path, TASK | (task or {}), **settings)


def save(name, content, **options):
    """Write `content`, an array or a dict of them, in the format of the name's suffix."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".npy"):
        np.save(name, content)
    elif name.endswith(".npz"):
        (np.savez_compressed if options else np.savez)(name, **content)
    elif name.endswith(".pt"):
        torch.save(content, name, **options)
    else:
        with h5py.File(name, "w") as file:
            for key, array in content.items():
                file.create_dataset(key, data=array, **options)
    return name


def frames(folder, name="{}.npy", clip=CLEAN, number=lambda t: t + 1):
    for t, frame in enumerate(clip):
        save(f"{folder}/{name.format(number(t))}", frame)
    return folder


def zipped(folder, prefix=""):
    with zipfile.ZipFile("all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(Path(folder).iterdir()):
            archive.write(path, prefix + path.name)
            archive.writestr(f"__MACOSX/{prefix}._{path.name}", "a resource fork")
        archive.writestr(f"{prefix}README.txt", "notes")
    return "all.zip"


def big_endian_pt():
    save("little.pt", torch.tensor(CLEAN))
    with zipfile.ZipFile("little.pt") as source, zipfile.ZipFile("big.pt", "w") as target:
        for name in source.namelist():
            swapped = {"byteorder": b"big", "0": CLEAN.astype(">f4").tobytes()}
            target.writestr(name, swapped.get(Path(name).name, source.read(name)))
    return "big.pt"


def packed_netcdf():
    with h5py.File(save("a.nc", {"u": (8 * CLEAN - 16).astype(np.int16)}), "a") as file:
        file["u"].attrs.update(scale_factor=[0.125], add_offset=[2.0], _FillValue=[-32768])
    return "a.nc"


VARIANTS = {
    "clean": lambda: save("a.npy", CLEAN),
    "float64": lambda: save("a.npy", CLEAN.astype(np.float64)),
    "half": lambda: save("a.npy", CLEAN.astype(np.float16)),
    "channels last": lambda: save("a.npy", np.ascontiguousarray(LAST)),
    "Fortran order": lambda: save("a.npy", np.asfortranarray(CLEAN)),
    "big-endian": lambda: save("a.npy", CLEAN.astype(">f4")),
    "all at once": lambda: save("é [1]/a b.npy", np.asfortranarray(LAST.astype(">f8"))[None]),
    "npz": lambda: save("a.npz", {"t": np.arange(14), "u": np.asfortranarray(LAST), "notes": np.array({})}),
    "compressed npz": lambda: save("a.npz", {"u": CLEAN.astype(">f2")}, compressed=True),
    "pt": lambda: save("a.pt", torch.tensor(CLEAN)),
    "pt of a view": lambda: save("a.pt", torch.tensor(np.tile(LAST, (2, 1, 1, 1))).permute(0, 3, 1, 2)[14:]),
    "pt of a negated view": lambda: save("a.pt", torch.tensor(-1j * CLEAN).conj().imag),
    "pt of bfloat16": lambda: save("a.pt", torch.tensor(LAST).bfloat16()),
    "pt of a dict": lambda: save(
        "a.pt", {"t": torch.ones(9), "run": {"u": torch.nn.Parameter(torch.tensor(CLEAN).double())}}
    ),
    "pt of a list": lambda: (save("a.pt", list(torch.tensor(CLEAN))), {"key": "*"}),
    "old pt": lambda: save("a.pt", torch.tensor(CLEAN).half(), _use_new_zipfile_serialization=False),
    "big-endian pt": big_endian_pt,
    "HDF5": lambda: save("a.h5", {"run/u": LAST.astype(">f8"), "x": np.arange(8)}, compression="gzip"),
    "HDF5 frames": lambda: (
        save("a.h5", {f"t{t}/u": frame for t, frame in enumerate(CLEAN)}),
        {"key": "/t*/u"},
    ),
    "packed netCDF": packed_netcdf,
    "a key a channel": lambda: (
        save("a.npz", dict(zip("uvp", CLEAN.swapaxes(0, 1), strict=True))),
        {"key": [*"uvp"]},
    ),
    "a key a field": lambda: (save("a.h5", {"u": LAST[..., :2], "p": CLEAN[:, 2]}), {"key": ["u", "p"]}),
    "other axes": lambda: (save("a.npy", CLEAN.T), {"axes": "xyct"}),
    "other channels": lambda: (
        save("a.npy", CLEAN[:, [2, 2, 1, 0]]),
        {"axes": "tcyx", "channels": [3, 2, 0]},
    ),
    "1, 10, 2": lambda: frames("flow"),
    "0.25, 0.5": lambda: frames("flow", "t{:g}.npy", LAST, lambda t: t / 4),
    "a pattern": lambda: frames(frames("flow", "u_{}.npy"), "p_{}.npy", -CLEAN) + "/u_*.npy",
    "zip": lambda: zipped(frames("flow")),
    "zip with a folder": lambda: zipped(frames("flow"), "Downloads/flow/"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_data_as_people_save_it_gives_what_clean_data_gives(either_way, variant):
    made = VARIANTS[variant]()
    path, settings = made if isinstance(made, tuple) else (made, {})
    splits = pickle.loads(pickle.dumps(read(path, rollout=2, **settings)))  # as a loader's workers get it
    for examples, starts, steps in (
        (splits.train, range(2, 10), 1),
        (splits.val, [10], 2),
        (splits.test, [12], 2),
    ):
        for (x, y), t in zip(examples, starts, strict=True):
            assert x.dtype == y.dtype == torch.float32
            np.testing.assert_array_equal(x, CLEAN[t - 2 : t].reshape(6, 6, 8), strict=True)
            np.testing.assert_array_equal(y, CLEAN[t : t + steps], strict=True)
    assert splits.fingerprint() == read(save("clean.npy", CLEAN), rollout=2).fingerprint()


def test_any_order_of_axes_is_read_patch_by_patch_in_3d(lazy):
    flow = np.random.default_rng(0).normal(size=(3, 2, 4, 4, 6, 8)).astype(np.float32)
    task = {"name": "super_resolve", "dimensions": 3, "frames": 1, "factor": 2}

    @given(
        st.permutations(range(6)),
        st.sampled_from([np.ascontiguousarray, np.asfortranarray]),
        st.integers(0, 11),
    )
    def check(order, layout, index):
        path, axes = save("a.npy", layout(flow.transpose(order))), "".join("ntczyx"[i] for i in order)
        splits = read(
            path, task, axes=axes, patch=4, stride=2, split="simulation", val_fraction=0.3, test_fraction=0.3
        )
        t, y, x = np.unravel_index(index, (2, 2, 3))
        coarse, fine = splits.train[index]
        np.testing.assert_array_equal(fine, flow[0, t, :, :, 2 * y : 2 * y + 4, 2 * x : 2 * x + 4])
        np.testing.assert_allclose(coarse, fine.view(4, 2, 2, 2, 2, 2, 2).mean((2, 4, 6)), atol=1e-6)
        np.testing.assert_array_equal(splits.test[0][1], flow[2, 0, :, :, :4, :4])

    check()


@pytest.mark.parametrize("split", ["time", "simulation"])
@pytest.mark.parametrize("task", [{}, {"name": "super_resolve", "factor": 2, "frames": 3}])
def test_no_frame_is_a_target_in_two_splits_and_no_clip_spans_two_simulations(split, task, assert_no_leak):
    for n in range(11):
        save(
            f"flow/run{n}.npy",
            np.broadcast_to(100.0 * n + np.arange(20 + n).reshape(-1, 1, 1, 1), (20 + n, 3, 2, 2)),
        )
    splits = read("flow", task, split=split, rollout=2, train_rollout=3)
    assert_no_leak(splits)
    for examples in (splits.train, splits.val, splits.test):
        assert all((x[::3, 0, 0].diff() == 1).all() for x, _ in examples)
    assert {int(y.max()) // 100 for _, y in splits.test} == (
        {9, 10} if split == "simulation" else {*range(11)}
    )


@pytest.mark.parametrize("has_val", [True, False])
def test_users_own_splits_are_kept_by_name(has_val, assert_no_leak):
    for name, shift in {"Train_1": 0, "test": 100, **({"valid": 200} if has_val else {})}.items():
        save(f"test/{name}.npy", CLEAN + shift)
    splits = read("test", split="name")
    found = [
        [round(y.mean().item(), -2) for _, y in part] for part in (splits.train, splits.val, splits.test)
    ]
    assert found == ([[0] * 12, [200] * 12, [100] * 12] if has_val else [[0] * 10, [0] * 2, [100] * 12])
    assert_no_leak(splits)
    with pytest.warns(UserWarning, match="set data.split=name"):
        read("test")
    save("test/more.npy", CLEAN)
    with pytest.raises(InputError, match=r"more.npy names no one split"):
        read("test", split="name")


def test_users_own_test_examples_keep_their_labels():
    images, classes = np.arange(30.0).reshape(30, 1, 1) * np.ones((4, 4)), np.arange(30) % 7
    save(
        "a.npz",
        {"x_train": images[:20], "y_train": classes[:20], "x_test": images[20:], "y_test": classes[20:]},
    )
    task = {"name": "classify", "inputs": ["scalar"], "frames": 1, "classes": 7}
    splits = read("a.npz", task, key="x_*", labels="y_*", split="name")
    train, val, test = (
        [(int(x.max()), int(y)) for x, y in part] for part in (splits.train, splits.val, splits.test)
    )
    assert len(val) == 3 and sorted(train + val) + test == [(i, i % 7) for i in range(30)]


def test_labels_stay_with_their_examples_however_the_names_sort():
    task = {"name": "classify", "inputs": ["scalar"], "frames": 1, "classes": 7}
    for i, name in enumerate(["a", "b", "m/a", "m/b", "m/c", "y", "z"]):
        save(f"set/{name}.npz", {"x": np.full((4, 4), i), "y": i})
    # The fields sort as a, ab, and their labels as ab, a.
    arrays = {"a-x": np.zeros((5, 4, 4)), "ab-x": np.ones((5, 4, 4)), "ay": np.zeros(5), "aby": np.ones(5)}
    for splits in (
        read("set", task, key="x", labels="y"),
        read("set", task, key="x", labels=save("labels.npy", np.arange(7))),
        read(save("a.npz", arrays), task, key="*-x", labels="*y"),
    ):
        assert all(x[0, 0, 0] == y for part in (splits.train, splits.val, splits.test) for x, y in part)
    arrays["devy"] = arrays.pop("aby")
    with pytest.raises(InputError, match=r"a.npz:ab-x matches \*-x, and has no counterpart"):
        read(save("a.npz", arrays), task, key="*-x", labels="*y")


def test_each_folder_of_frames_is_a_simulation_even_behind_a_link():
    frames("elsewhere", clip=-CLEAN), frames("flow/a")
    Path("flow/b").symlink_to("../elsewhere")
    assert read("flow").fingerprint() == read(save("a.npy", np.stack([CLEAN, -CLEAN]))).fingerprint()


def test_the_networks_scales_come_from_the_training_split_and_commute_with_the_group(network):
    def scales(clip):
        model = network("data=fields", "experiment=custom", "task.inputs=[vector,scalar]", "task.frames=2")
        model.calibrate(*read(save("a.npy", clip)).sample())
        return torch.cat([buffer.flatten() for buffer in model.buffers(recurse=False)])

    clip = CLEAN + np.float32([5, 1, 3])[:, None, None]
    later = np.concatenate([clip[:10], 9 * clip[10:]])
    assert torch.equal(scales(later), scales(clip)) and not torch.equal(scales(2 * clip), scales(clip))
    turned = FieldType("c4", TASK["inputs"]).transform(torch.tensor(clip), 1)
    torch.testing.assert_close(scales(turned.numpy()), scales(clip))


def test_every_value_and_setting_counts_in_the_fingerprint(either_way):
    prints = [
        read(save("a.npy", CLEAN), **settings).fingerprint()
        for settings in ({}, {"rollout": 2}, {"patch": 4}, {"patch": 4, "stride": 1})
    ]
    for t in range(len(CLEAN)):
        changed = CLEAN.copy()
        changed[t, -1, -1, -1] += 1
        prints.append(read(save("a.npy", changed)).fingerprint())
    assert len(set(prints)) == len(prints)


@pytest.mark.parametrize("labels", ["y", "labels.npy"])
def test_classes_stay_with_their_examples_and_reach_every_split(either_way, labels, assert_no_leak):
    classes = np.arange(60) // 20
    images = (classes + np.arange(60) / 100).reshape(60, 1, 1) * np.ones((60, 4, 4))
    save("a.npz", {"x": images, "y": classes}), save("labels.npy", classes[:, None].astype(float))
    task = {"name": "classify", "inputs": ["scalar"], "frames": 1, "classes": 3}
    splits = read("a.npz", task, labels=labels, val_fraction=0.25, test_fraction=0.25)
    for examples, count in ((splits.train, 30), (splits.val, 15), (splits.test, 15)):
        assert len(examples) == count and {int(y) for _, y in examples} == {0, 1, 2}
        assert all(
            x.shape == (1, 4, 4) and int(x[0, 0, 0]) == y and y.dtype == torch.int64 for x, y in examples
        )
    assert_no_leak(splits)
    with pytest.raises(InputError, match=r"labels from 0 to 2, and task.classes=2"):
        read("a.npz", task | {"classes": 2}, labels=labels)
    with pytest.raises(InputError, match=r"60 examples, and data.labels has 59"):
        read("a.npz", task, labels=save("few.npy", classes[1:]))


def with_value(value, dtype=np.float32):
    clip = LAST.astype(dtype)
    clip[13, 4, 5, 2] = value
    return clip


def edited(name, edit):
    Path(name).write_bytes(edit(Path(name).read_bytes()))
    return name


def cut(name):
    return edited(name, lambda content: content[:-900])


def flipped(name):
    return edited(name, lambda b: b[:3000] + bytes([b[3000] ^ 1]) + b[3001:])


def missing_netcdf():
    with h5py.File(save("a.nc", {"u": with_value(-999)}), "a") as file:
        file["u"].attrs["_FillValue"] = -999
    return "a.nc"


def stopped_early(name, **options):
    with h5py.File(name, "w") as file:
        file.create_dataset("u", CLEAN.shape, "f4", **options)[:12] = CLEAN[:12]
    return name


BAD = {
    r"a.h5:u is truncated.*2 of its chunks were never": lambda: stopped_early("a.h5", chunks=(1, 3, 6, 8)),
    r"a.nc:u holds NaN at index \[1[23], 0, 0, 0\]": lambda: stopped_early("a.nc", fillvalue=15 * 2.0**119),
    r"a.npy holds NaN at index \[13, 4, 5, 2\]": lambda: save("a.npy", with_value(np.nan)),
    r"a.h5:u holds -inf.* \[13, 4, 5, 2\]": lambda: save("a.h5", {"u": with_value(-np.inf)}),
    r"a.npy holds 1e\+300, which is beyond float32": lambda: save("a.npy", with_value(1e300, np.float64)),
    r"a.nc:u holds NaN": missing_netcdf,
    r"all.zip/14.npy holds NaN at index \[4, 5, 2\]": lambda: zipped(frames("flow", clip=with_value(np.nan))),
    r"a.npy is truncated.*promises 8,192 bytes, and it has 7,292": lambda: cut(save("a.npy", CLEAN)),
    r"a.npy is truncated.*has 16,384": lambda: edited(save("a.npy", CLEAN), lambda content: 2 * content),
    r"a.npz is truncated": lambda: cut(save("a.npz", {"u": CLEAN})),
    r"a.npz is truncated or damaged": lambda: flipped(save("a.npz", {"u": CLEAN})),
    r"a.pt is truncated": lambda: cut(save("a.pt", torch.tensor(CLEAN))),
    r"a.pt is truncated or damaged": lambda: flipped(save("a.pt", torch.tensor(CLEAN))),
    r"old.pt is truncated": lambda: cut(
        save("old.pt", torch.tensor(CLEAN), _use_new_zipfile_serialization=False)
    ),
    r"a.h5 is truncated": lambda: cut(save("a.h5", {"u": CLEAN})),
    r"all.zip is truncated": lambda: cut(zipped(frames("flow"))),
    r"a.npy is empty": lambda: edited(save("a.npy", CLEAN), lambda _: b""),
    r"a.npy is no .npy": lambda: edited(save("a.npy", CLEAN), lambda _: b"1,2,3\n"),
    r"a.npy is only a Git LFS": lambda: edited(save("a.npy", CLEAN), lambda _: b"version https://git-lfs."),
    r"a.npy holds .* complex": lambda: save("a.npy", CLEAN + 1j),
    r"a.npy .* ambiguous. Set data.axes=tcyx or data.axes=tyxc": lambda: save("a.npy", CLEAN[..., :3]),
    r"a.npy .* no usual layout of 3": lambda: save("a.npy", CLEAN[:, :2]),
    r"a.npz holds 2 arrays .* u \(14, 3, 6, 8\), v": lambda: save("a.npz", {"u": CLEAN, "v": CLEAN}),
    r"missing between flow/5.npy and flow/7.npy": lambda: frames("flow", number=lambda t: t + (t > 5)),
    r"flow/p13.npy and flow/u0.npy .* do not count up": lambda: frames(
        frames("flow", "u{}.npy", number=int), "p{}.npy", number=int
    ),
    r"may belong to different simulations": lambda: frames(frames("flow", "s1_t{}.npy"), "s2_t{}.npy"),
    r"flow/01.npy and flow/1.npy": lambda: frames(frames("flow"), "{:02}.npy"),
    r"flow/15.npy has the shape \(3, 6, 7\)": lambda: frames(
        frames("flow"), clip=CLEAN[:1, ..., 1:], number=lambda _: 15
    ),
    r"b.npy has the grid \(6, 7\)": lambda: (save("f/a.npy", CLEAN), save("f/b.npy", CLEAN[..., 1:]), "f")[
        -1
    ],
    r"a.npy has 3 frame\(s\). That leaves 0 for validation": lambda: save("a.npy", CLEAN[:3]),
    r"data.path=b.npy names nothing": lambda: "b.npy",
}


@pytest.mark.parametrize("message", BAD)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(either_way, message):
    with pytest.raises(InputError, match=message):
        read(BAD[message]()).fingerprint()


@pytest.mark.parametrize(
    ("shape", "field", "orders"),
    [
        ((16, 16, 40), "scalar", "tyx or data.axes=yxt"),
        ((16, 16, 40, 2), "vector", "tyxc or data.axes=yxtc"),
        ((3, 16, 16, 40, 1), "scalar", "ntyxc or data.axes=nyxtc"),
    ],
)
def test_a_series_whose_last_side_looks_like_time_is_ambiguous(shape, field, orders):
    with pytest.raises(InputError, match=rf"data.axes={orders}\."):
        read(save("a.npy", np.ones(shape)), {"inputs": [field]})


def test_frames_that_were_allotted_and_left_blank_get_a_warning(either_way):
    with pytest.warns(UserWarning, match=r"last frame of a.h5:u is all zeros"):
        read(stopped_early("a.h5"))
    with warnings.catch_warnings(action="error"):
        read(save("walled.npy", CLEAN * np.arange(6)[:, None] * np.arange(14)[:, None, None, None]))


def test_keys_in_another_order_than_the_fields_are_refused():
    with pytest.raises(InputError, match=r"a.npz, data.key names fields of \[1, 2\] channels"):
        read(save("a.npz", {"u": CLEAN[:, :2], "p": CLEAN[:, 2]}), key=["p", "u"], axes="tcyx")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pt", "old.pt", "pickle.npy"])
def test_nothing_is_unpickled(name):
    objects = np.full(CLEAN.shape, MakesAFolder())
    options = {"_use_new_zipfile_serialization": False} if name == "old.pt" else {}
    save(name, {"a.npy": objects, "a.npz": {"u": objects}}.get(name, MakesAFolder()), **options)
    if name == "pickle.npy":
        Path(name).write_bytes(pickle.dumps(MakesAFolder(), protocol=2))
    with pytest.raises(InputError, match=rf"{name}.* holds .*objects"):
        read(name)
    assert not Path("unpickled").exists()


def test_a_replaced_zip_is_unpacked_again():
    read(zipped(frames("flow")))
    assert (
        read(zipped(frames("flow", clip=-CLEAN))).fingerprint() == read(save("a.npy", -CLEAN)).fingerprint()
    )


def test_swapped_axes_of_an_incompressible_flow_get_a_warning():
    y, x = np.mgrid[:16, :16] / 5
    flow = np.stack([np.sin(x) * np.cos(2 * y), -np.cos(x) * np.sin(2 * y) / 2])
    path, task = save("a.npy", np.stack([flow.T] * 14)), {"inputs": ["vector"]}
    with pytest.warns(UserWarning, match=r"a.npy has a far smaller divergence"):
        read(path, task)
    with warnings.catch_warnings(action="error"):
        read(path, task, axes="txyc")
        read(save("noise.npy", np.random.default_rng(0).normal(size=(14, 2, 16, 16))), task)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of resident memory from /proc")
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "packed.npz", "a.pt", "a.h5"])
def test_large_data_is_never_in_memory_at_once_not_even_for_the_fingerprint(lazy, name):
    def peak():
        return next(
            1024 * int(line.split()[1])
            for line in Path("/proc/self/status").read_text().splitlines()
            if "VmHWM" in line
        )

    def write(shape):
        large = np.ones(shape, np.float32)
        content = {"a.npy": large, "a.pt": torch.from_numpy(large)}.get(name, {"u": large})
        return save(name, content, **{"compressed": True} if name == "packed.npz" else {})

    read(write((14, 3, 8, 8))).fingerprint()  # so that imports do not count
    write((120, 3, 128, 128))
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    splits = read(name)
    splits.fingerprint(), splits.test[-1]
    assert peak() - before < 120 * 3 * 128 * 128 * 4 / 3
