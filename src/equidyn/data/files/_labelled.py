"""Users' fields with a class each."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from equidyn.data._windows import Series, three_ranges
from equidyn.data.files._finding import File
from equidyn.data.files._formats import arrays_in
from equidyn.data.files._keys import choose
from equidyn.data.files._roles import splits_by_name
from equidyn.data.files._series import StoredSeries, in_memory_if_small
from equidyn.errors import InputError
from equidyn.seeds import private_generator


class _Labelled(Dataset[tuple[Tensor, Tensor]]):
    """The frames `indices` of all `series` in a row, each with its label."""

    def __init__(self, series: Sequence[Series], labels: Tensor, indices: list[int]) -> None:
        self._series, self._labels, self._indices = series, labels, indices
        self._starts = [0, *accumulate(one.shape[0] for one in series)]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        which = bisect_right(self._starts, example := self._indices[index]) - 1
        frame = example - self._starts[which]
        return self._series[which][frame : frame + 1, :][0].clone(), self._labels[example]


def read_labels(
    labels: str, files: Sequence[File], keys: Sequence[str] | None, data_dir: Path, classes: int, legacy: bool
) -> Tensor:
    """The class indices in the file `labels` if there is one, and else under that key in each of `files`.

    If both it and the fields' `keys` are patterns, they pair up by what the * stands for.
    """
    own = Path(labels).expanduser()
    patterns = [key for key in keys or () if key.count("*") == labels.count("*") > 0]
    is_file = own.is_file() or own.suffix == ".zarr"
    wanted, parts = None if is_file else [*patterns, labels], []
    for file in [File(own)] if is_file else files:
        for *_, array in choose(arrays_in(file, data_dir, legacy), wanted, file.name, 1, signed=not legacy):
            values = torch.from_numpy(array.read((slice(None),) * len(array.shape)))
            if values.squeeze().ndim > 1 or (values != values.round()).any():
                raise InputError(
                    f"{array.name} is no list of whole numbers. Save one class index an example."
                )
            if values.numel() and not 0 <= values.min() <= values.max() < classes:
                raise InputError(
                    f"{array.name} has labels from {values.min():g} to {values.max():g}, and "
                    f"task.classes={classes} allows 0 to {classes - 1}. Correct one of them."
                )
            parts.append(values.flatten().long())
    return torch.cat(parts)


def labelled_sets(
    stored: Sequence[StoredSeries], labels: Tensor, split: str, val_fraction: float, test_fraction: float
) -> list[_Labelled]:
    """Training, validation and test sets, by name or by one fixed shuffle: files are often sorted."""
    ends = [0, *accumulate(series.shape[0] for series in stored)]
    if ends[-1] != len(labels):
        raise InputError(
            f"data.path has {ends[-1]} examples, and data.labels has {len(labels)}. Use a matching pair."
        )
    named = splits_by_name([series.name for series in stored], split) or [list(range(len(stored))), [], []]
    pool, val, test = ([j for i in part for j in range(ends[i], ends[i + 1])] for part in named)
    order = torch.randperm(len(pool), generator=private_generator(0, "split"), device="cpu").tolist()
    parts = three_ranges(len(pool), 0 if val else val_fraction, 0 if test else test_fraction)
    sets = [
        own + sorted(pool[order[i]] for i in part) for own, part in zip(([], val, test), parts, strict=True)
    ]
    if not all(sets):
        raise InputError(
            f"{ends[-1]} examples leave a split empty. Change data.val_fraction and data.test_fraction."
        )
    series = in_memory_if_small(stored)
    return [_Labelled(series, labels, indices) for indices in sets]
