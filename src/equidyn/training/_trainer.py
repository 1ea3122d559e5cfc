"""The config's `trainer` section: checking it, finding its devices, and building Lightning's Trainer."""

import inspect
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from equidyn.data import Splits
from equidyn.errors import InputError, check_integer, nearest
from equidyn.launch.ranks import Devices, RankInfo, Ranks
from equidyn.lightning_internals import disable_signal_handlers
from equidyn.models import Convolution, FieldBatchNorm
from equidyn.training._data import named_splits

# The run folder and its records take the place of these.
_RESERVED = {"logger", "callbacks", "plugins", "enable_checkpointing", "default_root_dir", "barebones"}
_DDP = ("ddp", "ddp_find_unused_parameters_false", "ddp_find_unused_parameters_true")
_PRECISIONS = ["32-true", "64-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true"]
_PRECISIONS += ["32", "64", "16", "bf16", "transformer-engine", "transformer-engine-float16"]
_CHOICES = {
    "gradient_clip_algorithm": ("norm", "value"),
    "profiler": ("simple", "advanced", "pytorch", "xla"),
}


def check_trainer(settings: Mapping[str, Any]) -> None:
    """Refuse what a Trainer would refuse, or a run cannot use, beyond the ranges in the config's schema."""
    known = inspect.signature(Trainer).parameters.keys() - _RESERVED
    for key in settings.keys() - known:
        raise InputError(
            f"Unknown key 'trainer.{key}'.{nearest(key, known)} "
            f"The keys are the arguments of Lightning's Trainer, except {', '.join(sorted(_RESERVED))}."
        )
    if settings["max_steps"] in (-1, None) and settings["max_epochs"] in (-1, None):
        raise InputError("Training has no end. Set trainer.max_steps or trainer.max_epochs.")
    if _strategy(settings) not in ("auto", "single_device", *_DDP):
        raise InputError(f"A run cannot use trainer.strategy={settings['strategy']}. Leave it out, for DDP.")
    for key, value in settings.items():
        if fix := _fix(key, value, settings):
            raise InputError(f"Lightning refuses trainer.{key}={value}. {fix}")
    for key in ("fast_dev_run", "reload_dataloaders_every_n_epochs"):
        if not isinstance(count := settings.get(key, 0), bool):
            check_integer(f"trainer.{key}", count, least=0)
    with _lightnings_refusals():
        Timer(settings.get("max_time"))


def _fix(key: str, value: Any, settings: Mapping[str, Any]) -> str | None:
    """How to mend this setting, if Lightning would refuse it."""
    if value is None and key in ("max_steps", "num_nodes", "overfit_batches"):
        return "Give a number, or leave it out."
    if key == "accelerator" and value not in (names := ["auto", "gpu", *AcceleratorRegistry]):
        return f"Choose from: {', '.join(names)}."
    if key == "precision" and value is not None and str(value) not in _PRECISIONS:
        return f"Choose from: {', '.join(_PRECISIONS)}."
    if key in _CHOICES and isinstance(value, str | int) and str(value).lower() not in _CHOICES[key]:
        return f"Choose from: {', '.join(_CHOICES[key])}."
    is_amount = key.endswith(("_batches", "_interval")) and isinstance(value, int | float)
    if is_amount and (value < 0 or (value > 1 and value % 1)):
        return "Give a whole number of batches, or a share from 0 to 1."
    if key == "val_check_interval" and isinstance(value, float) and not settings["check_val_every_n_epoch"]:
        return "Give a whole number of batches, or set trainer.check_val_every_n_epoch."
    return None


def expected_devices(settings: Mapping[str, Any], elsewhere: bool = False) -> Devices:
    """What `devices_of` a Trainer would give, without one. `elsewhere`, an accelerator's type is "meta"."""
    name, wanted, nodes = settings["accelerator"], settings["devices"], settings.get("num_nodes", 1)
    if isinstance(wanted, int) and wanted != -1:
        check_integer("trainer.devices", wanted)
    if elsewhere:
        count = len(wanted) if isinstance(wanted, list) else wanted if isinstance(wanted, int) else 1
        return Devices((torch.device("cpu" if name == "cpu" else "meta"),) * max(count, 1), nodes)
    candidates = {"auto": ("tpu", "mps", "cuda", "cpu"), "gpu": ("mps", "cuda")}.get(name, (name,))
    available = (
        kind for one in candidates if (kind := AcceleratorRegistry[one]["accelerator"]).is_available()
    )
    if (accelerator := next(available, None)) is None:
        raise InputError(f"Lightning finds no device for trainer.accelerator={name}. Set it to auto or cpu.")
    if wanted == "auto":  # Lightning takes one in a notebook
        wanted = 1 if hasattr(sys, "ps1") or sys.flags.interactive else accelerator.auto_device_count()
    with _lightnings_refusals():
        local = tuple(accelerator.get_parallel_devices(accelerator.parse_devices(wanted)))
    return (
        Devices((torch.device("cpu"),)) if _strategy(settings) == "single_device" else Devices(local, nodes)
    )


def check_synchronised_norms(settings: Mapping[str, Any], devices: Devices, network: nn.Module) -> None:
    """With several devices, `sync_batchnorm` replaces every subclass of batch norm with torch's own class."""
    norms = {name: module for name, module in network.named_modules() if isinstance(module, _BatchNorm)}
    is_ddp = devices.world_size > 1 or _strategy(settings) in _DDP
    if not (settings.get("sync_batchnorm") and norms and is_ddp):
        return
    for name, norm in norms.items():
        if type(norm).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward, FieldBatchNorm.forward):
            raise InputError(
                f"trainer.sync_batchnorm=true would replace {name}, and lose the forward method of "
                f"{type(norm).__name__}. Make the batch norm a child of that module, and not its base class."
            )
    if devices.local[0].type == "cpu":
        raise InputError(
            "torch cannot synchronise batch norm between CPUs. Set trainer.sync_batchnorm=false."
        )


def check_precision(settings: Mapping[str, Any], network: nn.Module) -> None:
    """Refuses a precision that the network cannot be trained in."""
    by_winograd = any(isinstance(layer, Convolution) and layer._by_winograd for layer in network.modules())
    if by_winograd and "16" in str(settings.get("precision")):
        raise InputError(
            f"Winograd's algorithm rounds too much for trainer.precision={settings['precision']}. "
            "Set model.winograd=false, or use 32-true or 64-true."
        )
    # Lightning's true half precisions cast every tensor to a real dtype, which drops imaginary parts.
    complex_names = [
        name
        for name, tensor in (*network.named_parameters(), *network.named_buffers())
        if tensor.is_complex()
    ]
    if complex_names and settings.get("precision") in ("16-true", "bf16-true"):
        raise InputError(
            f"trainer.precision={settings['precision']} would drop the imaginary part of {complex_names[0]}. "
            "Use 32-true or 64-true."
        )


def build_trainer(
    settings: Mapping[str, Any],
    ranks: Ranks | None = None,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    io: CheckpointIO | None = None,
) -> Trainer:
    """The Trainer of one process. It starts no other, handles no signal, and writes nothing by itself.

    Building it also sets torch's global flags, as `trainer.deterministic` and `trainer.benchmark` say.
    """
    strategy = _strategy(settings)
    if ranks is not None and ranks.size > 2:
        # Without this DDP regroups the gradients after a process's first step. That changes the order in
        # which three or more ranks are summed, so a resumed run would round differently.
        strategy = "ddp_find_unused_parameters_true"
    with _lightnings_refusals():
        trainer = Trainer(
            # A run's loaders shard themselves.
            **{**settings, "strategy": strategy, "use_distributed_sampler": False},
            callbacks=list(callbacks),
            logger=False,
            plugins=[_Environment(ranks.info if ranks else RankInfo()), *([io] if io else [])],
            default_root_dir=os.devnull,  # under SLURM, it would resume from any hpc_ckpt file there
        )
    trainer.loggers = list(loggers)  # as an argument, `fast_dev_run` would drop them
    disable_signal_handlers(trainer)
    return trainer


def devices_of(trainer: Trainer) -> Devices:
    """The devices that Lightning has chosen."""
    strategy: Any = trainer.strategy
    if isinstance(strategy, SingleDeviceStrategy):
        return Devices((strategy.root_device,))
    if type(trainer.strategy) is not DDPStrategy or strategy.launcher.is_interactive_compatible:  # it forks
        raise InputError(
            f"A run cannot use the {type(strategy).__name__} that trainer.strategy=auto chooses here. "
            "Use one device, or start the run from a script."
        )
    return Devices(tuple(strategy.parallel_devices), trainer.num_nodes)


def check_batch_limits(trainer: Trainer, splits: Splits, batch_size: int, ranks: Ranks) -> None:
    """Lightning would refuse these only when it gets to a split: for the test, once training is over."""
    for name, examples in named_splits(splits).items():
        key = f"limit_{name.partition('_')[0]}_batches"
        limit, batches = getattr(trainer, key), math.ceil(len(examples) / (batch_size * ranks.size))
        if name == "train":
            kept = min(limit, batches) if isinstance(limit, int) else int(limit * batches)
            if not kept:
                raise InputError(f"trainer.{key}={limit} leaves none of {batches} batches. Raise it.")
            interval = trainer.val_check_interval
            if trainer.check_val_every_n_epoch is not None and interval is not None and interval > kept:
                raise InputError(
                    f"trainer.val_check_interval={interval} exceeds an epoch's {kept} batches. "
                    "Lower it, or set trainer.check_val_every_n_epoch=null."
                )
        elif 0 < limit * batches < 1:
            raise InputError(
                f"trainer.{key}={limit} leaves none of the {name} split's {batches} batches. "
                "Raise it, or set it to 0 for none."
            )


def planned_length(trainer: Trainer, splits: Splits, batch_size: int, ranks: Ranks) -> tuple[int, int]:
    """The optimiser steps and the whole epochs that the run will have, unless it stops early."""
    limit, batches = trainer.limit_train_batches, math.ceil(len(splits.train) / (batch_size * ranks.size))
    kept = min(limit, batches) if isinstance(limit, int) else int(limit * batches)
    epoch_steps = math.ceil(kept / trainer.accumulate_grad_batches)
    steps = min(n for n in (trainer.max_steps, (trainer.max_epochs or -1) * epoch_steps) if n > 0)
    return steps, steps // epoch_steps


def _strategy(settings: Mapping[str, Any]) -> str:
    return str(settings.get("strategy", "auto")).lower()


@contextmanager
def _lightnings_refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Lightning has many types for a setting that it refuses
        raise InputError(f"Lightning refuses the trainer.* settings: {error}") from None


class _Environment(LightningEnvironment):
    """Keeps Lightning from taking over when it sees SLURM's variables, and from starting processes."""

    def __init__(self, rank: RankInfo) -> None:
        super().__init__()
        self._info = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def node_rank(self) -> int:
        return self._info.node

    def local_rank(self) -> int:
        return self._info.local_rank

    def teardown(self) -> None:
        """The base class would delete WORLD_SIZE, which is the launcher's."""
