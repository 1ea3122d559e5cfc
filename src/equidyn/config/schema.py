"""The keys of a run's config: the type, default, range and meaning of each.

To add a key, add a field to its section below, and read it where it is needed, as in
`config["optimizer"]["lr"]`. A config is a plain dict, and these classes only describe it. The new key can
then be typed, set in files and swept, and its value is checked. A stored run that lacks the key counts as
having its default, so it still resumes, repeats and pools with new runs.
"""
# ruff: noqa: RUF009 (`key` returns a dataclass field)

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from equidyn.config.limits import check_counts
from equidyn.errors import InputError, check_choice

UNSET: Any = object()
"""Stands for no value, where None is one."""


@dataclass(frozen=True)
class Key:
    """What the schema says of one key, besides its type.

    Attributes:
        description: For the manual's table of keys, in Markdown.
        default: Without one, the key is in a config only if a file or the command line sets it.
        least: The lowest number allowed. `most` is the highest, and `above` and `below` exclude the bound.
        before: The value that runs stored without this key were trained with, if that is not the default.
            Set it to the former default whenever you change one.
        incidental: It changes no result, so a run may be resumed with another value.
        offered: A user's `model._target_` gets it if it has an argument of that name, and checks it itself.
        passed_if_set: Such a module gets it, unchecked, unless it is null. Every key that is added to `model`
            needs this, since a module written before it may have an argument of that name.
    """

    description: str
    default: Any = UNSET
    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None
    before: Any = UNSET
    incidental: bool = False
    offered: bool = False
    passed_if_set: bool = False


def key(description: str, default: Any = UNSET, **facts: Any) -> Any:
    """A field of a section. The arguments are those of `Key`."""
    return field(metadata={"key": Key(description, default, **facts)})


@dataclass
class Model:
    """The network. `model=NAME` chooses a file that sets `model.name` and `model.layer`."""

    group: str = key("The symmetry group, such as `c4` or `octahedral`", "c4", offered=True)
    match: Literal["parameters", "width"] = key("What is equal between models", "parameters")
    width: int = key("Hidden channels of the plain CNN that others are matched to", 32, least=1, offered=True)
    parameters: int | None = key("A parameter count that picks the width instead", None, least=1)
    init: Literal["default", "equivariant", "steerable"] = key(
        "The last two start with the filters of that strictly equivariant network", "default"
    )
    last_gain: float | None = key(
        "Multiplies the last filter at the start. By default 0.1 for super-resolution, and else 1",
        None,
        above=0,
        passed_if_set=True,
    )
    winograd: bool | None = key(
        "If true, 3x3 convolutions in 2D use Winograd's algorithm: faster on a CPU from 64 channels",
        None,
        passed_if_set=True,
    )
    depth: int = key("The number of convolutions", 5, least=2, offered=True)
    kernel_size: int = key("The side of a filter", 3, least=1, offered=True)
    pool_after: list[int] = key("The layers, from 1, after which the image is halved", [], offered=True)
    activation: Literal["silu", "gelu", "tanh", "relu"] = key(
        "The nonlinearity. The Hessian misses the kinks of `relu`", "silu", offered=True
    )
    norm: Literal["auto", "none", "batch", "instance"] = key(
        "`auto` is `instance` for super-resolution in 3D, and else `none`", "auto", offered=True
    )
    separable: Literal["auto"] | bool = key(
        "Whether group convolutions are separable; with `auto`, in 3D only", "auto"
    )
    dropout: float = key("The dropout probability", 0.0, least=0, below=1, offered=True)
    alpha: float = key("The weight of a relaxed model's penalty", 1e-3, least=0)
    penalty: Literal["l1", "l2"] = key("The norm of that penalty", "l1")


@dataclass
class Optimizer:
    """The optimiser and its learning rates."""

    name: Literal["adam", "adamw", "sgd", "muon", "custom"] = key(
        "That of `torch.optim`, or `equidyn.Muon`. Setting `_target_` makes it `custom`", "adam"
    )
    _target_: str | None = key("Any optimiser class. Keys that are not listed here are its arguments")
    lr: float = key("The learning rate", 1e-3, above=0)
    weight_decay: float = key("The optimiser's `weight_decay`", 0.0, least=0)
    momentum: float | None = key(
        "By default 0 for SGD and 0.95 for Muon; or Adam's first beta, by default 0.9", None, least=0, below=1
    )
    schedule: Literal["cosine", "constant", "linear", "exponential", "custom"] = key(
        "`cosine` and `linear` reach 0 at the planned end. Setting `scheduler._target_` makes it `custom`",
        "cosine",
    )
    decay: float = key("`exponential` multiplies the rate by this", 0.9, above=0, most=1)
    decay_every_n_epochs: int = key("The epochs between those decays", 1, least=1)
    warmup_steps: int = key("The rate first rises linearly over these steps", 0, least=0)


@dataclass
class Scheduler:
    """A learning-rate scheduler of any class, in place of `optimizer.schedule`."""

    _target_: str | None = key("The class. Keys that are not listed here are its arguments")
    interval: Literal["step", "epoch"] = key("When it steps; by default, after each optimiser step")
    monitor: Literal["val/loss", "val/rmse", "val/mae", "val/accuracy"] = key(
        "What a plateau scheduler gets after each validation; by default `val/loss`"
    )


@dataclass
class EarlyStopping:
    """With early stopping, the best weights are tested, and not the last."""

    patience: int | None = key("Stop after so many validations without a lower `val/loss`", None, least=1)
    min_delta: float = key("The least fall of `val/loss` that counts", 0.0, least=0)


@dataclass
class Trainer:
    """Arguments of Lightning's `Trainer`. Most others may be added too."""

    max_steps: int | Literal[-1] | None = key("The run's length in optimiser steps", -1, least=1)
    max_epochs: int | Literal[-1] | None = key(
        "Its length in epochs. One of the two must be set", -1, least=1
    )
    accelerator: str = key("Such as `cpu` or `cuda`", "auto", incidental=True)
    # The number of processes does change results, and is compared as such: devices=[1] may become [3].
    devices: Any = key("How many to train on, or a list of their indices", 1, incidental=True)
    deterministic: Any = key("Whether to use only deterministic algorithms; or `warn`", True)
    log_every_n_steps: int = key("How often `train/*` is recorded", 10, least=1)
    val_check_interval: float = key("The batches between validations, or a share of an epoch", 50, above=0)
    check_val_every_n_epoch: int | None = key("Validate by epochs instead", None, least=1)
    num_sanity_val_steps: int = key("The batches to validate on at step 0; -1 is all", -1, least=-1)
    enable_progress_bar: bool = key("Show a progress bar", True, incidental=True)
    enable_model_summary: bool = key("Print the model's layers", False, incidental=True)
    num_nodes: int | None = key("The number of machines", least=1, incidental=True)
    accumulate_grad_batches: int = key("The batches in one optimiser step", least=1)
    gradient_clip_val: float | None = key("Clip the gradient to this norm", least=0)
    min_steps: int | None = key("Early stopping waits for this step", least=0)
    min_epochs: int | None = key("Early stopping waits for this epoch", least=0)
    limit_train_batches: float = key("The batches of an epoch, or a share of them", above=0)
    limit_val_batches: float | None = key("The validation batches, or a share of them; 0 is none", least=0)
    limit_test_batches: float | None = key("The test batches, or a share of them; 0 is none", least=0)
    overfit_batches: float | None = key("Train and validate on so few batches", least=0)
    profiler: Any = key("One of Lightning's profilers, by name", incidental=True)


@dataclass
class Task:
    """What the network predicts. The file that `data=NAME` chooses sets the keys that its data needs."""

    name: Literal["forecast", "classify", "super_resolve"] = key("The task")
    inputs: Any = key("The fields of one frame in channel order, each `scalar` or `vector`")
    dimensions: int = key("The number of spatial dimensions", 2, least=2, most=3)
    frames: int = key("The frames in one input", 1, least=1)
    periodic: bool = key("Whether convolutions wrap around the edges", False)
    classes: Any = key("To classify: the number of classes")
    factor: Any = key("To super-resolve: how many times finer the output is")


@dataclass
class Callbacks:
    """What all probes share. A probe's own section may override the keys up to `batch_size`."""

    every_n_steps: Literal["auto"] | int | None = key(
        "Measure every so many steps. With `auto`, each probe is measured as often as suits its cost",
        None,
        least=1,
    )
    every_n_epochs: int | None = key("Measure every so many epochs", None, least=1)
    per_decade: int | None = key("Measure this often for each factor of ten in steps", None, least=1)
    at_steps: list[int] | None = key("Measure at these steps alone", None)
    at_best: bool | None = key("Also measure the weights that early stopping tests, as `best/*`", None)
    budget: Literal["auto"] | float | None = key(
        "A share of the training work; `auto` is 0.2 in a run of over 2,500 steps", None, above=0
    )
    examples: int = key("The size of the measuring set, drawn once from the training split", least=1)
    batch_size: int | None = key(
        "For measuring. By default the training one; without batch norm, at most `examples` / 4", least=1
    )
    mode: Literal["train", "eval"] = key("The network's mode while it is measured")
    loss: Literal["total", "task", "penalty"] = key("The trained loss, without weight decay, or a part of it")
    augment: bool | None = key("`null` follows `augment`; `false` measures the loss without it", None)
    seed: int = key("Seeds the measuring set, which does not follow `seed`", least=0)
    cache_bytes: int | None = key(
        "The memory for graphs that a probe keeps between its products. By default 1 GiB", None, least=0
    )
    auto_interval: int = key("Under `every_n_steps: auto`, the interval of a probe that sets none", least=1)


@dataclass
class Logger:
    """A mirror of the run folder, chosen by `logger=NAME`. TensorBoard has only `figures`."""

    name: Literal["none", "wandb", "tensorboard"] = key("Where metrics are mirrored")
    project: str = key("The W&B project")
    entity: str | None = key("The W&B team")
    group: str | None = key("The W&B group; by default, the sweep's name")
    offline: bool = key("Write to disk, for a later `wandb sync`")
    figures: bool = key("Upload the report's figures once the run has finished", True)
    checkpoints: bool = key("Upload the checkpoints then, as the artifact `model-<run id>`", True)
    timeout: float = key("The seconds to wait for the server, at the start and at the end", 60, above=0)


@dataclass(kw_only=True)
class Config:
    """The keys of the run as a whole."""

    seed: int = key("Seeds the weights, data order, dropout and augmentation", 0, least=0, most=2**32 - 1)
    run_dir: str | None = key("The run folder; by default a fresh one in `runs/`", None, incidental=True)
    data_dir: str = key("Where data is read and cached", "data", incidental=True)
    resume: bool = key("Go on with the run in `run_dir`", False, incidental=True)
    init_from: str | None = key("Start from the weights of this run folder or checkpoint", None)
    trust: bool = key("Let a stored config import code from outside equidyn", False, incidental=True)
    sweep: str | None = key("The name of the sweep that the run belongs to", None, incidental=True)
    batch_size: int = key("The examples in a batch, per device", 8, least=1, most=2**31)
    loss: str | None = key("By default the task's own: `mse` or `cross_entropy`. On fields, also `l1`", None)
    augment: bool = key("Transform each training example by a random element of `model.group`", False)
    train_fraction: float = key(
        "The share of the training examples to use. A smaller one is a subset of a larger one",
        1.0,
        above=0,
        most=1,
    )
    subset_seed: int = key("Seeds the choice of those examples", 0, least=0)
    checkpoint_every_n_steps: int | None = key(
        "Keep `step_<n>.ckpt` files besides `last.ckpt` and `best.ckpt`", None, least=1, incidental=True
    )
    checkpoints_per_decade: int | None = key(
        "Keep so many of them for each factor of ten in steps", None, least=1, incidental=True
    )
    model: Model
    optimizer: Optimizer
    scheduler: Scheduler
    early_stopping: EarlyStopping
    trainer: Trainer
    task: Task
    callbacks: Callbacks
    logger: Logger


SECTIONS: dict[str, Any] = {"": Config} | {f.name: f.type for f in fields(Config) if is_dataclass(f.type)}
"""The class of each section, by name. The top level has the name `""`."""

OFFERED = tuple(f.name for f in fields(Model) if f.metadata["key"].offered)
"""The keys of `model` that a user's module gets, if its signature names them."""

PASSED_IF_SET = tuple(f.name for f in fields(Model) if f.metadata["key"].passed_if_set)
"""Those that it gets unless they are null."""

# A file of a config group sets these sections, or only the user does. The others start from their defaults.
_SET_BY_FILES = ("task", "callbacks", "logger", "scheduler")

# equidyn has always stored these. A config without one was written by hand, and no value is assumed for it.
_ALWAYS_STORED = {
    "": "seed run_dir data_dir batch_size checkpoint_every_n_steps",
    "model": "group match width depth kernel_size pool_after activation norm dropout alpha penalty",
    "optimizer": "lr weight_decay schedule",
    "trainer": "max_steps max_epochs accelerator devices deterministic log_every_n_steps val_check_interval "
    "check_val_every_n_epoch num_sanity_val_steps enable_progress_bar enable_model_summary",
    "callbacks": "every_n_steps",
}


@cache
def keys(section: str = "") -> dict[str, tuple[Any, Key]]:
    """The type and the `Key` of each of a section's own keys, by name."""
    return {f.name: (f.type, f.metadata["key"]) for f in fields(SECTIONS[section]) if f.metadata}


def dotted_keys() -> Iterator[tuple[str, Key]]:
    """Every key of the schema, with a name such as `optimizer.lr`."""
    for section in SECTIONS:
        for name, (_, spec) in keys(section).items():
            yield f"{section}.{name}".lstrip("."), spec


def defaults(section: str = "") -> dict[str, Any]:
    """The defaults of a section, or else the config that composing starts from.

    Examples:
        >>> defaults("task")
        {'dimensions': 2, 'frames': 1, 'periodic': False}
        >>> defaults()["optimizer"]["lr"]
        0.001
    """
    found = {name: spec.default for name, (_, spec) in keys(section).items() if spec.default is not UNSET}
    if not section:
        found |= {name: defaults(name) for name in SECTIONS if name and name not in _SET_BY_FILES}
    return copy.deepcopy(found)


def upgrade(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config, with the keys that were added since, at the values that its run was trained with.

    A current config comes back equal, as does one without a `model` section, which is not equidyn's. `stored`
    is left as it is. The `task` section is not filled, because current configs omit its defaults too: read it
    as `defaults("task") | config["task"]`.

    Examples:
        >>> upgrade({"model": {"name": "cnn"}})["model"]["init"]
        'default'
    """
    if not isinstance(stored.get("model"), Mapping):
        return dict(stored)
    config = _filled(stored, "")
    for section in SECTIONS:
        values = config.get(section, None if section in _SET_BY_FILES else {})
        if section in ("", "task") or not isinstance(values, Mapping):
            continue
        filled = _filled(values, section)
        if section == "logger" and values.get("name") != "wandb":
            kept = {*values, "figures"} if values.get("name") == "tensorboard" else values
            filled = {name: value for name, value in filled.items() if name in kept}
        if filled:
            config[section] = filled
    data = config.get("data")
    if isinstance(data, Mapping) and data.get("_target_") == "equidyn.data.smoke_plumes":
        config["data"] = {**data, "source": data.get("source", "simulated")}
    return config


def _filled(values: Mapping[str, Any], section: str) -> dict[str, Any]:
    filled, always_stored = dict(values), _ALWAYS_STORED.get(section, "").split()
    for name, (_, spec) in keys(section).items():
        value = spec.default if spec.before is UNSET else spec.before
        if name not in values and name not in always_stored and value is not UNSET:
            filled[name] = copy.deepcopy(value)
    return filled


def validate(config: Mapping[str, Any]) -> None:
    """Check the type and the range of each key that `config` has, so it may hold only some sections.

    This builds and imports nothing. What depends on several keys, on the data or on the machine is checked
    where it is used, and so are the arguments of a `_target_`.

    Raises:
        InputError: Naming the first key that is wrong, and the values that it takes.

    Examples:
        >>> validate({"optimizer": {"lr": 0}})
        Traceback (most recent call last):
        equidyn.errors.InputError: optimizer.lr is 0. Set it to a number above 0.
    """
    check_counts(config)
    for section in SECTIONS:
        values = config.get(section, {}) if section else config
        if not isinstance(values, Mapping):
            raise InputError(f"{section} is a section, but is set to {values!r}. Set the keys inside it.")
        for name, (kind, spec) in keys(section).items():
            if name in values and not ((spec.offered or spec.passed_if_set) and values.get("_target_")):
                _check(f"{section}.{name}".lstrip("."), values[name], kind, spec)


def _check(name: str, value: Any, kind: Any, spec: Key) -> None:
    if get_origin(kind) is Literal:
        check_choice(name, value, get_args(kind))
    elif not any(_fits(value, option, spec) for option in _options(kind)):
        raise InputError(f"{name} is {value!r}. Set it to {allowed(kind, spec)}.")


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _fits(value: Any, kind: Any, spec: Key) -> bool:
    if kind in (Any, str):  # a name may look like a number
        return True
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is list:
        return isinstance(value, list | tuple) and all(_fits(item, get_args(kind)[0], spec) for item in value)
    if kind not in (int, float):
        return isinstance(value, kind)
    return (
        isinstance(value, int | kind)
        and not isinstance(value, bool)
        and -math.inf < value < math.inf
        and (spec.least is None or value >= spec.least)
        and (spec.above is None or value > spec.above)
        and (spec.most is None or value <= spec.most)
        and (spec.below is None or value < spec.below)
    )


def allowed(kind: Any, spec: Key) -> str:
    """The values that a key takes, in words, such as "a whole number of at least 1, or null"."""
    if len(options := _options(kind)) > 1:
        return ", or ".join(allowed(option, spec) for option in options)
    if get_origin(kind) is Literal:
        return ", ".join(map(str, get_args(kind)))
    if get_origin(kind) is list:
        return f"a list, each entry {allowed(get_args(kind)[0], spec)}"
    if kind not in (int, float):
        return {bool: "true or false", NoneType: "null", str: "text"}.get(kind, "")
    bounds = {"of at least": spec.least, "above": spec.above, "at most": spec.most, "below": spec.below}
    words = " and ".join(f"{word} {bound}" for word, bound in bounds.items() if bound is not None)
    if spec.least is not None and spec.most is not None:
        words = f"from {spec.least} to {spec.most}"
    return f"a {'whole ' if kind is int else ''}number {words}".strip()
