"""MNIST, Fashion-MNIST and other sets of four IDX files."""

import gzip
import hashlib
import math
import struct
import warnings
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from equidyn.data._cache import download
from equidyn.data._splits import Load, Splits, staged
from equidyn.errors import InputError, check_choice, check_integer, check_number
from equidyn.files import Location, as_path
from equidyn.seeds import private_generator
from equidyn.symmetry import FieldType

_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


@dataclass(frozen=True)
class _Source:
    url: str
    folder: str  # as torchvision lays it out, so that either finds the other's download
    md5s: tuple[str, ...]  # of the gzipped files, in the order of _NAMES


_SOURCES = {
    "mnist": _Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        "MNIST/raw",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion_mnist": _Source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        "FashionMNIST/raw",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
}


@staged
def idx_images(
    data_dir: Location, fallback: str | None = "mnist", mirror: str | None = None, val_fraction: float = 0.05
) -> Load:
    """Images to classify, from the four IDX files of MNIST or of a set in its format.

    Args:
        data_dir: The folder with the files, gzipped or not.
        fallback: `mnist`, `fashion_mnist` or None. If `data_dir` itself has no IDX files, this set is read
            from a folder below it, and downloaded where it is absent.
        mirror: A URL to download from.
        val_fraction: The share of the training file, at its end, that is for validation.

    Returns:
        Images `[1, y, x]` in [0, 1], and their class indices.
    """
    data_dir = as_path(data_dir)
    _check(fallback, val_fraction)
    return lambda: _load(data_dir, fallback, mirror, val_fraction)


@staged
def rotated_images(
    data_dir: Location,
    fallback: str | None = "mnist",
    mirror: str | None = None,
    val_fraction: float = 0.05,
    seed: int = 0,
    upright_training: bool = False,
) -> Load:
    """`idx_images`, each rotated by a fixed angle of its own, drawn uniformly from the circle.

    Arguments that are not listed, and the shapes, are those of `idx_images`.

    Args:
        seed: Chooses the angles.
        upright_training: Whether to rotate only the test images.
    """
    data_dir = as_path(data_dir)
    _check(fallback, val_fraction)
    check_integer("data.seed", seed, least=0)
    if not isinstance(upright_training, bool):
        raise InputError(f"data.upright_training is {upright_training!r}. Set it to true or false.")
    return lambda: _load(data_dir, fallback, mirror, val_fraction, None if upright_training else seed, seed)


def _check(fallback: str | None, val_fraction: float) -> None:
    check_number("data.val_fraction", val_fraction, below=1)
    if fallback is not None:
        check_choice("data.fallback", fallback, _SOURCES)


def _load(
    data_dir: Path,
    fallback: str | None,
    mirror: str | None,
    val_fraction: float,
    train_seed: int | None = None,
    test_seed: int | None = None,
) -> Splits:
    """A file's images are rotated if it has a seed."""
    folder = data_dir
    if fallback is not None and not any(_find(data_dir, name) for name in _NAMES):
        warnings.warn(
            f"{data_dir} itself has no IDX files, so this run uses data.fallback={fallback}.", stacklevel=1
        )
        folder = _download_missing(data_dir, _SOURCES[fallback], mirror)
    paths = []
    for name in _NAMES:
        if (path := _find(folder, name)) is None:
            raise InputError(
                f"{folder / name} is missing, with or without .gz. "
                "Put it there, or point data_dir at a folder that has all four IDX files."
            )
        paths.append(path)

    (images, labels), (test_images, test_labels) = _read_pair(*paths[:2]), _read_pair(*paths[2:])
    if images.shape[1:] != test_images.shape[1:]:
        raise InputError(f"{paths[0]} and {paths[2]} hold images of different sizes. Use files of one set.")
    cut = len(images) - round(val_fraction * len(images))
    if not 0 < cut < len(images):
        raise InputError(
            f"data.val_fraction={val_fraction} of {len(images)} images leaves a split empty. Change it."
        )
    if train_seed is not None:
        images = _rotated(images, private_generator(train_seed, "training angles"))
    if test_seed is not None:
        test_images = _rotated(test_images, private_generator(test_seed, "test angles"))
    return Splits(
        TensorDataset(images[:cut], labels[:cut]),
        TensorDataset(images[cut:], labels[cut:]),
        TensorDataset(test_images, test_labels),
        {"source": str(folder)},
    )


def _rotated(images: Tensor, generator: torch.Generator) -> Tensor:
    """By cubic interpolation, which blurs too little to give the angle away."""
    angles = 2 * math.pi * torch.rand(len(images), generator=generator, dtype=torch.float64, device="cpu")
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(-1, 2, 2)
    action = FieldType("c4", ["scalar"]).action
    return torch.cat([*map(action.apply, images.split(1024), rotations.split(1024))]).clamp(0, 1)


def _find(folder: Path, name: str) -> Path | None:
    # Some archives unpack to "train-images.idx3-ubyte".
    spellings = [stem + suffix for stem in (name, name.replace("-idx", ".idx")) for suffix in ("", ".gz")]
    return next((folder / spelling for spelling in spellings if (folder / spelling).is_file()), None)


def _download_missing(data_dir: Path, source: _Source, mirror: str | None) -> Path:
    folder = data_dir / source.folder
    for name, md5 in zip(_NAMES, source.md5s, strict=True):
        if _find(folder, name) is None:
            download(
                f"{(mirror or source.url).rstrip('/')}/{name}.gz",
                folder / f"{name}.gz",
                partial(_check_md5, md5),
                "Point data_dir at a folder that has the four IDX files. On Debian and Ubuntu, "
                "`apt install dataset-fashion-mnist` puts a set in /usr/share/datasets/fashion-mnist.",
            )
    return folder


def _check_md5(md5: str, path: Path) -> None:
    if hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() != md5:
        raise ValueError("what arrived has the wrong checksum")


def _read_pair(images_path: Path, labels_path: Path) -> tuple[Tensor, Tensor]:
    images, labels = _read_idx(images_path, 3), _read_idx(labels_path, 1)
    if len(images) != len(labels) or not images.numel():
        raise InputError(
            f"{images_path} has {len(images)} images and {labels_path} has {len(labels)} labels. "
            "Use a pair of files that belong together and are not empty."
        )
    return images[:, None] / 255, labels.long()


def _read_idx(path: Path, ndim: int) -> Tensor:
    """The unsigned bytes of an IDX file with `ndim` axes. Its content says whether it is gzipped."""

    def damaged(cause: object) -> InputError:
        return InputError(f"{path} is damaged: {cause}. Replace it with a good copy.")

    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise damaged(error) from None
    header = 4 + 4 * ndim
    if len(content) < header or content[:4] != bytes([0, 0, 8, ndim]):
        raise damaged(f"it does not start as an IDX file of {ndim}-dimensional unsigned bytes")
    shape = struct.unpack(f">{ndim}I", content[4:header])
    if len(content) - header != math.prod(shape):
        raise damaged(f"its header promises {math.prod(shape)} values, and it has {len(content) - header}")
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).reshape(shape).copy())
