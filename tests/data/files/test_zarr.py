import json
import shutil
from pathlib import Path

import pytest
import zarr
from numpy.testing import assert_array_equal

from equidyn import InputError


def save(flow, name="a.zarr", version=3, frames=range(8), **options):
    array = zarr.create_array(
        name, shape=flow.shape, dtype="f4", chunks=(1, 2, 4, 5), zarr_format=version, **options
    )
    for t in frames:
        array[t] = flow[t]
    return name


def edit(path, **entries):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | entries))


@pytest.mark.parametrize("version", [2, 3])
def test_a_store_is_read_alone_in_a_folder_and_in_a_zip(version, flow, frames_of):
    assert (flow == 0).any()  # which equals the fill value, and is data all the same
    save(flow, "runs/a.zarr", version)
    shutil.make_archive("inner", "zip", "runs/a.zarr"), shutil.make_archive("outer", "zip", "runs")
    for path in ("runs/a.zarr", "runs", "inner.zip", "outer.zip"):
        assert_array_equal(frames_of(path), flow)


@pytest.mark.parametrize(
    "options", [{"version": 2}, {"version": 2, "fill_value": None}, {}, {"shards": (8, 2, 4, 5)}]
)
def test_a_missing_chunk_is_not_read_as_zeros(options, flow, frames_of):
    with pytest.raises(InputError, match=r"a.zarr is missing a chunk"):
        frames_of(save(flow, frames=[0, 1, 2, 4, 5, 6, 7], **options))


def test_a_chunk_of_zeros_that_was_written_is_data(flow, frames_of):
    flow[0] = 0
    assert_array_equal(frames_of(save(flow, config={"write_empty_chunks": True})), flow)


def test_a_missing_codec_is_named(flow, frames_of):
    edit(f"{save(flow, '2.zarr', 2)}/.zarray", compressor={"id": "squeeze"})
    codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "squeeze"}]
    edit(f"{save(flow, '3.zarr', 3)}/zarr.json", codecs=codecs)
    for path in ("2.zarr", "3.zarr"):
        with pytest.raises(InputError, match=r"compression filter that is not installed.*squeeze"):
            frames_of(path)


def test_no_chunk_is_unpickled(flow, frames_of):
    edit(f"{save(flow, version=2)}/.zarray", compressor={"id": "pickle"})
    with pytest.raises(InputError, match=r"a.zarr is .*pickle"):
        frames_of("a.zarr")
