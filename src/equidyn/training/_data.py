"""A run's data: the splits that its config names, and each rank's batches of them."""

import math
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset

from equidyn.config import defaults, upgrade
from equidyn.config.targets import bind
from equidyn.data import Splits, fields
from equidyn.data.files import READER
from equidyn.errors import InputError
from equidyn.launch.ranks import Ranks
from equidyn.runs import read_settings
from equidyn.seeds import private_generator

Position = dict[str, Any]
"""Where training stands: an epoch's `order`, a `batch` in it, and the global generators before its fetch."""


def named_splits(splits: Splits) -> dict[str, Any]:
    """Each data set, under the prefix of its scores."""
    more = {f"test_{name}": split for name, split in splits.more_tests.items()}
    return {"train": splits.train, "val": splits.val, "test": splits.test, **more}


def test_splits(splits: Splits) -> dict[str, Any]:
    """Those of `named_splits` that are tested on."""
    return {name: split for name, split in named_splits(splits).items() if name.startswith("test")}


def load_splits(config: Mapping[str, Any], trained_on: Mapping[str, Any] | None = None) -> Splits:
    """The data set, with `train_fraction` of its training examples.

    They are the start of one seeded shuffle, so a smaller share is a subset of every larger one.
    Files are read as they were for `trained_on` (see `as_recorded`), or else for the run in `run_dir`.
    """
    return _load(as_recorded(config, _data_of_run(config) if trained_on is None else trained_on))


def as_recorded(config: Mapping[str, Any], trained_on: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, set to read its files as a stored run did. Warns where that is not what they hold.

    Args:
        trained_on: The section "data" of the run's meta.json, or the content of one of its checkpoints.
    """
    fingerprint = trained_on.get("fingerprint")
    if (
        fingerprint is None
        or trained_on.get("reader") == READER
        or "reader" in config["data"]
        or bind(config["data"], "data").func is not fields
    ):
        return dict(config)
    right, right_fingerprint = _try_loading(config)
    if right_fingerprint == fingerprint:
        return dict(config)
    legacy = {**config, "data": {**config["data"], "reader": 1}}
    recorded, recorded_fingerprint = _try_loading(legacy)
    if isinstance(recorded, InputError) or recorded_fingerprint == right_fingerprint:
        return dict(config)
    # Other data, too, is read in the order that the network was trained with, if its meta.json is at hand.
    if recorded_fingerprint != fingerprint and (
        isinstance(right, InputError) or "examples" not in trained_on
    ):
        return dict(config)
    if isinstance(right, InputError):
        fault = f"would be refused for a new run: {right}"
    elif right.facts["axes"] != recorded.facts["axes"]:
        fault = f"has the axes {right.facts['axes']}, and this run read them as {recorded.facts['axes']}."
    elif flipped := right.facts.get("flipped"):
        fault = f"has coordinates that fall along {' and '.join(flipped)}, which this run did not heed."
    else:
        fault = (
            "has signed frame numbers, frame times, links, unsigned integers or MATLAB arrays "
            "that this run misread."
        )
    warnings.warn(
        f"{config['data']['path']} {fault} The run keeps the axis order, frame order and values that it was "
        "trained with, so its results may be wrong. A new run reads the files as they are meant.",
        stacklevel=1,
    )
    return legacy


def _data_of_run(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """What identifies the data of the run in `run_dir`, if there is one."""
    if config.get("run_dir") is not None:
        with suppress(InputError):
            data = read_settings(Path(config["run_dir"]))[1].get("data", {})
            return {key: data.get(key) for key in ("fingerprint", "reader")}
    return {}


def _try_loading(config: Mapping[str, Any]) -> tuple[Splits | InputError, str | None]:
    """The data and its fingerprint, or why it is refused. Its warnings come when it is loaded for use."""
    try:
        with warnings.catch_warnings(action="ignore"):
            splits = _load(config)
            return splits, splits.fingerprint()
    except InputError as error:
        return error, None


def _load(config: Mapping[str, Any]) -> Splits:
    config = defaults() | upgrade(config)
    fraction, seed = config["train_fraction"], config["subset_seed"]
    splits = bind(config["data"], "data")(Path(config["data_dir"]))
    if not isinstance(splits, Splits):
        raise InputError(
            f"{config['data']['_target_']} returned a {type(splits).__name__}. "
            "Return equidyn.data.Splits(train, val, test)."
        )
    if fraction == 1:
        return splits
    total = len(splits.train)
    if not (count := round(fraction * total)):
        raise InputError(f"train_fraction={fraction} leaves none of the {total} training examples. Raise it.")
    kept = torch.randperm(total, generator=private_generator(seed, "training subset"))[:count]
    return replace(splits, train=Subset(splits.train, sorted(kept.tolist())))


class TrainingBatches(DataLoader[Any]):
    """A shuffled loader that can go on from any batch.

    The order has a generator of its own, so every model sees the same batches. n ranks together take the
    batches that one would take at n times the batch size; an epoch's last is filled up to a multiple of n.
    To whoever inspects it, this is a plain loader of the whole set.

    Args:
        start: The `position` of the batch to serve first, with the generators as they were then.
    """

    def __init__(
        self, examples: Any, batch_size: int, seed: int, ranks: Ranks, shuffle: bool, start: Position | None
    ) -> None:
        self._order = torch.Generator().manual_seed(seed)
        super().__init__(examples, batch_size, shuffle=shuffle, generator=self._order)
        self._rank, self._ranks, self._device = ranks.rank, ranks.size, ranks.device
        self._global_batch_size, self._start = batch_size * ranks.size, start
        self._current: Position = {}

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self._global_batch_size)  # type: ignore[arg-type]

    def __iter__(self) -> Any:
        first = 0
        if self._start is not None:
            self._order.set_state(self._start["order"])
            first = self._start["batch"]
        order = self._order.get_state()
        indices: Any = islice(self._own_indices(), first, None)
        batches = iter(DataLoader(self.dataset, batch_sampler=indices, generator=self._order))
        return self._serve(batches, order, first)

    def position(self) -> Position:
        """Of the batch that was served last, as tensors and plain data."""
        name, key, *rest = self._current["numpy"]
        return self._current | {"numpy": (name, key.tolist(), *rest)}

    def _own_indices(self) -> Iterator[list[int]]:
        for batch in BatchSampler(self.sampler, self._global_batch_size, drop_last=False):
            size = math.ceil(len(batch) / self._ranks) * self._ranks
            yield [batch[i % len(batch)] for i in range(self._rank, size, self._ranks)]

    def _serve(self, batches: Iterator[Any], order: torch.Tensor, first: int) -> Iterator[Any]:
        # Only now, since Lightning makes iterators that it never uses, and start-up draws random numbers.
        if self._start is not None:
            _set_generator_states(self._start, self._device)
            self._start = None
        for number in range(first, len(self)):
            # Before the fetch, in which a data set may draw numbers too.
            self._current = {"order": order, "batch": number, **_generator_states(self._device)}
            yield next(batches)


def evaluation_batches(examples: Any, batch_size: int, ranks: Ranks) -> DataLoader[Any]:
    """This rank's shard of `examples`, in their order."""
    if ranks.size == 1:
        return DataLoader(examples, batch_size)
    shard = DistributedSampler[Any](examples, ranks.size, ranks.rank, shuffle=False)
    return DataLoader(examples, batch_size, sampler=shard)


def _generator_states(device: torch.device) -> dict[str, Any]:
    states = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def _set_generator_states(states: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)
