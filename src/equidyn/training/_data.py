"""From the config to the examples that are trained on."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Subset

from equidyn.data import Splits
from equidyn.errors import InputError, check_integer, check_number
from equidyn.seeds import private_generator
from equidyn.targets import bind


def check_subset(config: Mapping[str, Any]) -> tuple[float, int]:
    """The share of the training examples to keep, and the seed that chooses them."""
    fraction, seed = (
        config.get("train_fraction", 1.0),
        config.get("subset_seed", 0),
    )  # stored configs lack them
    check_number("train_fraction", fraction)
    if fraction > 1:
        raise InputError(f"train_fraction is {fraction}. Set it to a share of at most 1, such as 0.25.")
    check_integer("subset_seed", seed, least=0)
    return fraction, seed


def load_splits(config: Mapping[str, Any]) -> Splits:
    """The data set, with `train_fraction` of its training examples.

    They are the start of one seeded shuffle, so a smaller share is a subset of every larger one.
    """
    fraction, seed = check_subset(config)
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
