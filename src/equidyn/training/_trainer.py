"""From the config's `trainer` section to a Lightning Trainer."""

import inspect
from collections.abc import Mapping
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment

from equidyn.errors import InputError, check_integer, nearest
from equidyn.training._progress import StepProgress

# The run folder and its records take the place of these.
_RESERVED = {"logger", "callbacks", "plugins", "enable_checkpointing", "default_root_dir", "barebones"}


def build_trainer(settings: Mapping[str, Any], callbacks: list[Callback], label: str) -> Trainer:
    """A Trainer without loggers."""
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
    if settings["enable_progress_bar"]:
        callbacks = [*callbacks, StepProgress(label)]
    try:
        # Naming the environment keeps Lightning from taking over when it sees SLURM's variables.
        trainer = Trainer(**settings, callbacks=callbacks, logger=False, plugins=[LightningEnvironment()])
    except Exception as error:  # Lightning has many types for a setting that it refuses
        raise InputError(f"Lightning refuses the trainer.* settings: {error}") from None
    if trainer.world_size > 1:
        raise InputError("A run trains on one device. Set trainer.devices=1 and trainer.num_nodes=1.")
    return trainer


def check_validation_interval(trainer: Trainer, epoch_batches: int) -> None:
    """Lightning would refuse this only once training has begun."""
    interval = trainer.val_check_interval
    if trainer.check_val_every_n_epoch is not None and interval is not None and interval > epoch_batches:
        raise InputError(
            f"trainer.val_check_interval={interval} exceeds an epoch's {epoch_batches} batches. "
            "Lower it, or set trainer.check_val_every_n_epoch=null."
        )
