import dataclasses
import gzip
import hashlib
import struct

import pytest
import torch

from equidyn import InputError
from equidyn.data import _digits, idx_images, rotated_images


@pytest.mark.parametrize("zipped", [True, False])
def test_files_are_read_gzipped_or_not(tmp_path, write_idx, zipped):
    arrays = write_idx(tmp_path, zipped)
    splits = idx_images(tmp_path, fallback=None, val_fraction=0.25)
    images = torch.tensor(arrays["train-images-idx3-ubyte"])[:, None] / 255
    assert torch.equal(splits.train.tensors[0], images[:30])
    assert torch.equal(splits.val.tensors[0], images[30:])
    assert splits.test.tensors[1].tolist() == arrays["t10k-labels-idx1-ubyte"].tolist()


def test_names_that_archivers_and_browsers_leave_are_read(tmp_path, write_idx):
    write_idx(tmp_path)
    expected = idx_images(tmp_path, fallback=None).fingerprint()
    (tmp_path / "train-images-idx3-ubyte.gz").rename(tmp_path / "train-images.idx3-ubyte")
    unzipped = tmp_path / "t10k-labels-idx1-ubyte.gz"
    unzipped.write_bytes(gzip.decompress(unzipped.read_bytes()))
    assert idx_images(tmp_path, fallback=None).fingerprint() == expected


@pytest.mark.parametrize(
    ("zipped", "damage", "cause"),
    [
        (True, lambda content: content[:-20], "ended before"),
        (True, lambda content: content[:999] + bytes([content[999] ^ 1]) + content[1000:], "CRC"),
        (False, lambda content: content[:-1], "promises 5760 values, and it has 5759"),
        (False, lambda content: b"<html>Not found</html>", "does not start as an IDX file"),
        (False, lambda content: b"", "does not start as an IDX file"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, write_idx, zipped, damage, cause):
    write_idx(tmp_path, zipped)
    (path,) = tmp_path.glob("train-images*")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=rf"{path.name} is damaged: .*{cause}"):
        idx_images(tmp_path, fallback=None)


def test_labels_of_another_split_are_refused(tmp_path, write_idx):
    write_idx(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(
        (tmp_path / "t10k-labels-idx1-ubyte.gz").read_bytes()
    )
    with pytest.raises(InputError, match=r"has 40 images .* has 10 labels"):
        idx_images(tmp_path, fallback=None)


@pytest.fixture
def mirror(served, write_idx, monkeypatch):
    """A loopback server of a small set that stands in for MNIST: its URL and its folder."""
    url, served = served
    md5s = tuple(hashlib.md5((served / f"{name}.gz").read_bytes()).hexdigest() for name in write_idx(served))
    monkeypatch.setitem(_digits._SOURCES, "mnist", dataclasses.replace(_digits._SOURCES["mnist"], md5s=md5s))
    return url, served


def test_absent_files_are_downloaded_once(tmp_path, mirror):
    url, served = mirror
    expected = idx_images(served, fallback=None).fingerprint()
    with pytest.warns(UserWarning, match="uses data.fallback=mnist"):
        assert idx_images(tmp_path / "data", mirror=url).fingerprint() == expected
    assert idx_images(tmp_path / "data", mirror=f"{url}/gone").fingerprint() == expected


def test_a_failed_or_wrong_download_leaves_nothing(tmp_path, mirror):
    url, served = mirror
    with pytest.raises(InputError, match=r"(?s)404.*Point data_dir"):
        idx_images(tmp_path / "data", mirror=f"{url}/gone")
    (served / "train-images-idx3-ubyte.gz").write_bytes(b"something else")
    with pytest.raises(InputError, match="wrong checksum"):
        idx_images(tmp_path / "data", mirror=url)
    assert [path.suffix for path in (tmp_path / "data").rglob("*") if path.is_file()] == [".lock"]


def test_an_incomplete_set_is_not_filled_up_from_another(tmp_path, mirror, write_idx):
    write_idx(tmp_path / "data")
    (tmp_path / "data" / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(InputError, match="t10k-labels-idx1-ubyte is missing"):
        idx_images(tmp_path / "data", mirror=mirror[0])


def _write_images(folder, image, counts=(300, 100)):
    """Copies of one image, whose labels count up."""
    for split, count in zip(("train", "t10k"), counts, strict=True):
        arrays = {"images-idx3": image.expand(count, -1, -1), "labels-idx1": torch.arange(count) % 10}
        for name, array in arrays.items():
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte").write_bytes(header + array.byte().numpy().tobytes())


def test_rotated_images_are_turned_about_the_centre_by_uniform_seeded_angles(tmp_path, assert_no_leak):
    y, x = torch.meshgrid(torch.arange(28) - 13.5, torch.arange(28) - 13.5, indexing="ij")

    def spot(angle):
        return (-((x - 7 * angle.cos()) ** 2 + (y - 7 * angle.sin()) ** 2) / 12).exp()

    _write_images(tmp_path, (255 * spot(torch.tensor(0.0))).round())
    splits = rotated_images(tmp_path, fallback=None)
    images = torch.cat([split.tensors[0][:, 0] for split in (splits.train, splits.val, splits.test)])
    angles = torch.atan2((images * y).sum((1, 2)), (images * x).sum((1, 2)))
    assert (images - spot(angles[:, None, None])).abs().max() < 0.01
    assert (angles.sort().values / (2 * torch.pi) - torch.linspace(-0.5, 0.5, 400)).abs().max() < 0.08
    assert splits.test.tensors[1].tolist() == [i % 10 for i in range(100)]
    assert_no_leak(splits)

    assert rotated_images(tmp_path, fallback=None).fingerprint() == splits.fingerprint()
    assert rotated_images(tmp_path, fallback=None, seed=1).fingerprint() != splits.fingerprint()
    upright = rotated_images(tmp_path, fallback=None, upright_training=True)
    assert torch.equal(upright.train.tensors[0], idx_images(tmp_path, fallback=None).train.tensors[0])
    assert torch.equal(upright.test.tensors[0], splits.test.tensors[0])


def test_no_image_is_in_two_splits(tmp_path, write_idx, assert_no_leak):
    write_idx(tmp_path)
    assert_no_leak(idx_images(tmp_path, fallback=None))
