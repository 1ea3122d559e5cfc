"""Splits that users have made themselves, and named: train.npy, x_test, valid/."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import reduce

from equidyn.errors import InputError

_WORDS = ({"train", "training"}, {"val", "valid", "validation"}, {"test", "testing"})


def splits_by_name(names: Sequence[str], split: str) -> list[list[int]] | None:
    """With `split="name"`, the indices of `names` for training, validation (perhaps none) and test."""
    words = [Counter(re.findall("[a-z]+", name.lower())) for name in names]
    shared = reduce(Counter.__and__, words)  # such as the folders above
    own = [set(counts - shared) for counts in words]
    train, val, test = ([i for i, found in enumerate(own) if found & role] for role in _WORDS)
    if split != "name":
        if train and (val or test):
            warnings.warn(
                f"{names[train[0]]} and {names[(test or val)[0]]} are pooled and split afresh. "
                "To keep your own splits, set data.split=name.",
                stacklevel=1,
            )
        return None
    if not train or not test:
        raise InputError(
            "data.split=name needs files, folders or keys with the words train and test. Rename them."
        )
    places = Counter(train + val + test)
    for i, name in enumerate(names):
        if places[i] != 1:
            raise InputError(f"{name} names no one split. Put just one of train, val and test in its name.")
    return [train, val, test]
