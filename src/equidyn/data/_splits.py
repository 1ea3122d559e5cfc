"""What a data set is: a function that returns `Splits`, and whose settings can be checked before it runs."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from equidyn.errors import InputError
from equidyn.files import Location
from equidyn.seeds import private_generator

Examples = Any
"""A map-style data set: `len(examples)`, and `examples[i] -> (input, target)`."""

_SAMPLE_VALUES = 2**24


@dataclass(frozen=True)
class Splits:
    """The training, validation and test sets of a data set.

    Each is a map-style `Dataset` of `(input, target)` pairs, and may read its examples lazily. An input is
    `[frames * channels, (z,) y, x]`, oldest frame first. A target is a class index, the next frames
    `[steps, channels, (z,) y, x]`, or the middle frame on a finer grid `[channels, (z,) y, x]`.

    Attributes:
        train: The training set.
        val: The validation set.
        test: The test set.
        facts: What to record about the data in the run's meta.json.
        more_tests: Further test sets by name, whose scores are logged as `test_<name>/*`.

    Examples:
        >>> inputs, targets = torch.zeros(10, 2, 8, 8), torch.zeros(10, 1, 2, 8, 8)
        >>> parts = slice(6), slice(6, 8), slice(8, 10)
        >>> splits = Splits(*(TensorDataset(inputs[part], targets[part]) for part in parts))
        >>> len(splits.train), len(splits.fingerprint())
        (6, 64)
    """

    train: Examples
    val: Examples
    test: Examples
    facts: dict[str, Any] = field(default_factory=dict)
    more_tests: dict[str, Examples] = field(default_factory=dict)

    def fingerprint(self) -> str:
        """A hash of every value that training and evaluation see. Lazy sets are read piece by piece."""
        digest = hashlib.sha256()
        for name, split in [("", self.train), ("", self.val), ("", self.test), *self.more_tests.items()]:
            digest.update(name.encode())
            for tensor in _contents(split):
                digest.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
                digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def sample(self) -> tuple[Tensor, Tensor]:
        """Training inputs and targets to take scales from.

        These are all of them if they are in memory or hold at most 2^24 values, and else a fixed random part
        of that size.
        """
        if not len(self.train):
            raise InputError("The training split has no examples. Check the data and how it is split.")
        if isinstance(self.train, TensorDataset):
            inputs, targets = self.train.tensors
            return inputs, targets
        count = max(1, _SAMPLE_VALUES // sum(torch.as_tensor(part).numel() for part in self.train[0]))
        order = torch.randperm(len(self.train), generator=private_generator(0, "sample"), device="cpu")
        inputs, targets = default_collate([self.train[i] for i in sorted(order[:count].tolist())])
        return inputs, targets


def _contents(split: Examples) -> Iterator[Tensor]:
    """Tensors that together determine the examples."""
    if isinstance(split, TensorDataset):
        yield from split.tensors
    elif isinstance(split, Subset):
        yield from _contents(split.dataset)
        yield torch.as_tensor(split.indices)
    elif hasattr(split, "_contents"):  # our own sets, whose overlapping examples would repeat each frame
        yield from split._contents()
    else:
        for index in range(len(split)):
            yield from map(torch.as_tensor, split[index])


Settings = ParamSpec("Settings")
Load = Callable[[], Splits]

_PLANS: dict[Callable[..., Splits], Callable[..., Load]] = {}


def staged(plan: Callable[Settings, Load]) -> Callable[Settings, Splits]:
    """Make a data set of `plan`, which checks its arguments and returns the function that loads the data.

    Calling the result runs both stages. `check_settings` runs the first, so a sweep can fail before its jobs.
    """

    @wraps(plan)
    def load(*arguments: Settings.args, **settings: Settings.kwargs) -> Splits:
        return plan(*arguments, **settings)()

    _PLANS[load] = plan
    return load


def check_settings(data: partial[Any], data_dir: Location) -> None:
    """Check a data set's arguments without simulating, downloading or reading anything.

    Args:
        data: A data set function with its keyword arguments bound. Users' own functions are not checked.
        data_dir: The folder that it would be called with.

    Raises:
        InputError: If `data(data_dir)` would refuse an argument.
    """
    if plan := _PLANS.get(data.func):
        plan(data_dir, **data.keywords)
