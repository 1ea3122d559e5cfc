"""From the config's `trainer` section to a Lightning Trainer."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from equidyn.data import Splits
from equidyn.errors import InputError, check_integer, check_number, nearest
from equidyn.models import FieldBatchNorm
from equidyn.training._batches import evaluation_batches
from equidyn.training._progress import StepProgress
from equidyn.training._task import named_splits

# The run folder and its records take the place of these.
_RESERVED = {"logger", "callbacks", "plugins", "enable_checkpointing", "default_root_dir", "barebones"}


def build_trainer(
    settings: Mapping[str, Any], callbacks: list[Callback], label: str, elsewhere: bool = False
) -> Trainer:
    """A Trainer without loggers. With `elsewhere`, it is on one CPU whatever devices are asked for."""
    known = inspect.signature(Trainer).parameters.keys() - _RESERVED
    for key in settings.keys() - known:
        raise InputError(
            f"Unknown key 'trainer.{key}'.{nearest(key, known)} "
            f"The keys are the arguments of Lightning's Trainer, except {', '.join(sorted(_RESERVED))}."
        )
    limits = [key for key in ("max_steps", "max_epochs") if settings[key] not in (-1, None)]
    if not limits:
        raise InputError("Training has no end. Set trainer.max_steps or trainer.max_epochs.")
    for key in (*limits, "log_every_n_steps", "accumulate_grad_batches"):
        check_integer(f"trainer.{key}", settings.get(key, 1))
    check_integer("trainer.num_sanity_val_steps", settings["num_sanity_val_steps"], least=-1)
    for key in ("val_check_interval", "limit_train_batches"):
        if not isinstance(amount := settings.get(key, 1), int | float) or not amount > 0:
            raise InputError(
                f"trainer.{key} is {amount!r}. Give a number of batches, or a share of an epoch."
            )
    for key in ("limit_val_batches", "limit_test_batches", "overfit_batches", "gradient_clip_val"):
        if settings.get(key) is not None:
            check_number(f"trainer.{key}", settings[key], zero=True)
    for key, least in (("check_val_every_n_epoch", 1), ("num_nodes", 1), ("min_steps", 0), ("min_epochs", 0)):
        if settings.get(key) is not None:
            check_integer(f"trainer.{key}", settings[key], least)
    if settings["enable_progress_bar"]:
        callbacks = [*callbacks, StepProgress(label)]
    settings = {**settings, "use_distributed_sampler": False}  # a run's loaders shard themselves
    if elsewhere:
        if isinstance(settings["devices"], int) and settings["devices"] != -1:
            check_integer("trainer.devices", settings["devices"])
        settings |= {"accelerator": "cpu", "devices": 1}
    trainer = _construct(settings, callbacks)
    strategy = trainer.strategy
    if not isinstance(strategy, SingleDeviceStrategy):
        if type(strategy) is not DDPStrategy or not isinstance(strategy.launcher, _SubprocessScriptLauncher):
            raise InputError(
                f"A run cannot use trainer.strategy={settings['strategy']}. Leave it out, for DDP."
            )
        # Without this DDP regroups the gradients after a process's first step. That changes the order in
        # which three or more ranks are summed, so a resumed run would round differently.
        if trainer.world_size > 2:
            strategy._ddp_kwargs["find_unused_parameters"] = True
    # Lightning's own SIGTERM handler exits with status 0, saves nothing, and under DDP can hang.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer


def check_synchronised_norms(trainer: Trainer, network: nn.Module) -> None:
    """With several devices, `sync_batchnorm` replaces every subclass of batch norm with torch's own class."""
    norms = {name: module for name, module in network.named_modules() if isinstance(module, _BatchNorm)}
    if not norms or isinstance(trainer.strategy, SingleDeviceStrategy):
        return
    for name, norm in norms.items():
        if type(norm).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward, FieldBatchNorm.forward):
            raise InputError(
                f"trainer.sync_batchnorm=true would replace {name}, and lose the forward method of "
                f"{type(norm).__name__}. Make the batch norm a child of that module, and not its base class."
            )
    if trainer.strategy.root_device.type == "cpu":
        raise InputError(
            "torch cannot synchronise batch norm between CPUs. Set trainer.sync_batchnorm=false."
        )


def check_batches(trainer: Trainer, epoch_batches: int) -> None:
    """Lightning would refuse these only once training has begun."""
    limit = trainer.limit_train_batches
    batches = min(limit, epoch_batches) if isinstance(limit, int) else int(limit * epoch_batches)
    if not batches:
        raise InputError(
            f"trainer.limit_train_batches={limit} leaves none of {epoch_batches} batches. Raise it."
        )
    interval = trainer.val_check_interval
    if trainer.check_val_every_n_epoch is not None and interval is not None and interval > batches:
        raise InputError(
            f"trainer.val_check_interval={interval} exceeds an epoch's {batches} batches. "
            "Lower it, or set trainer.check_val_every_n_epoch=null."
        )


def check_shares(trainer: Trainer, splits: Splits, batch_size: int) -> None:
    """Lightning would refuse a share that leaves no batch only when it gets there: for tests, at the end."""
    for name, examples in named_splits(splits).items():
        if name == "train" or not len(examples):
            continue
        key = "limit_val_batches" if name == "val" else "limit_test_batches"
        share, batches = getattr(trainer, key), len(evaluation_batches(examples, batch_size, trainer))
        if 0 < share * batches < 1:
            raise InputError(
                f"trainer.{key}={share} leaves none of the {name} split's {batches} batches. "
                "Raise it, or set it to 0 for none."
            )


def _construct(settings: Mapping[str, Any], callbacks: list[Callback]) -> Trainer:
    try:
        # Under SLURM, Lightning would resume from any hpc_ckpt file in its root folder; so it has none.
        return Trainer(
            **settings,
            callbacks=callbacks,
            logger=False,
            plugins=[_Environment()],
            default_root_dir=os.devnull,
        )
    except Exception as error:  # Lightning has many types for a setting that it refuses
        raise InputError(f"Lightning refuses the trainer.* settings: {error}") from None


class _Environment(LightningEnvironment):
    """Keeps Lightning from taking over when it sees SLURM's variables, and from starting processes."""

    seat = (0, 0)

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def node_rank(self) -> int:
        return self.seat[0]

    def local_rank(self) -> int:
        return self.seat[1]

    def teardown(self) -> None:
        """The base class would delete WORLD_SIZE, which is the launcher's."""
