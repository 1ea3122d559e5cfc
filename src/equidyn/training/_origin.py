"""`init_from`: starting a run from stored weights, and the record of where they came from."""

import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from equidyn.config import completed, differences, is_incidental
from equidyn.errors import InputError
from equidyn.models import read_checkpoint
from equidyn.runs import CHECKPOINTS, LOGGED, META, read_json
from equidyn.training._tasks import Task

# They leave the function that the weights compute as it is, or change the shapes, which are compared.
_HARMLESS = ("alpha", "penalty", "dropout", "init", "match", "width", "parameters")


@dataclass(frozen=True)
class Origin:
    """The weights that a run starts from, and the `facts` about them that its meta.json keeps."""

    weights: dict[str, Tensor]
    facts: dict[str, Any]

    def load_into(self, task: Task, fingerprint: str) -> None:
        """Give `task` the weights and the buffers, so that it predicts as the stored network did.

        Args:
            fingerprint: Of the new run's data.
        """
        if self.facts["fingerprint"] not in (None, fingerprint):
            warnings.warn(
                "init_from was trained on other data. The network keeps the scales of that data, so a "
                "regression loss is in its units too; rmse and mae are in those of the new data.",
                stacklevel=1,
            )
        _take_mode_of(task, self.weights)
        task.load_state_dict(self.weights)
        task.train()


def read_origin(task: Task, recorded: Mapping[str, Any] | None = None) -> Origin | None:
    """What `init_from` names, if it is set and fits `task`. No code is imported, so it needs no trust.

    Args:
        recorded: The facts from an earlier attempt at this run, whose weights these must be.
    """
    if task.config["init_from"] is None:
        return None
    file = _checkpoint_file(Path(str(task.config["init_from"])).expanduser())
    content = read_checkpoint(file)
    weights, stored = content["state_dict"], content["config"]
    _check_fit(task, weights, stored, file)
    facts = {
        "checkpoint": str(file.resolve()),
        "step": content["global_step"],
        "sha256": _digest(weights),
        "fingerprint": content.get("fingerprint"),
        "recipe": _recipe(content, file),
    }
    if recorded is not None and recorded["sha256"] != facts["sha256"]:
        raise InputError(
            f"The weights in {file} are not those that this run began with, from step {recorded['step']}. "
            "Restore them, or choose another run_dir."
        )
    return Origin(weights, facts)


def check_not_logged(folder: Path, fix: str) -> None:
    """Refuse a run that `RunLogger` wrote for a user's own training."""
    if (folder / META).is_file() and LOGGED in read_json(folder / META):
        raise InputError(f"RunLogger wrote {folder}, so equidyn cannot rebuild its model. {fix}")


def _checkpoint_file(path: Path) -> Path:
    run = path.parent.parent if path.is_file() else path.parent if path.name == CHECKPOINTS else path
    check_not_logged(run, "Give init_from a run of `equidyn train`.")
    if path.is_file():
        return path
    if not path.exists():
        raise InputError(f"init_from {path} does not exist. Name a .ckpt file, or the folder of one run.")
    if not (file := run / CHECKPOINTS / "last.ckpt").is_file():
        raise InputError(
            f"init_from {path} has no {CHECKPOINTS}/last.ckpt. Name a .ckpt file, or the folder of one run."
        )
    if (run / META).is_file() and (status := read_json(run / META).get("status")) != "finished":
        warnings.warn(f"init_from takes the last checkpoint of a run whose status is {status}.", stacklevel=1)
    return file


def _take_mode_of(task: Task, weights: Mapping[str, Tensor]) -> None:
    if task.state_dict().keys() != weights.keys():
        task.eval()  # in which escnn's layers have more entries: their cached filters


def _check_fit(task: Task, weights: Mapping[str, Tensor], stored: Mapping[str, Any], file: Path) -> None:
    _take_mode_of(task, weights)
    own, given = ({k: tuple(v.shape) for k, v in state.items()} for state in (task.state_dict(), weights))
    task.train()
    old, new = ({name: config[name] for name in ("model", "task")} for config in (stored, task.config))
    changed = differences(old, new)
    if misfits := [name for name in own | given if own.get(name) != given.get(name)]:
        shapes = [shapes.get(misfits[0], "absent") for shapes in (given, own)]
        fix = f"Set the model's keys as they were: {'; '.join(changed)}" if changed else "Restore its code"
        raise InputError(
            f"The weights in {file} do not fit this network: {misfits[0]} is {shapes[0]} there, and "
            f"{shapes[1]} here. {fix}."
        )
    harmless = tuple(f"model.{name} " for name in _HARMLESS)
    if changed := [phrase for phrase in changed if not phrase.startswith(harmless)]:
        warnings.warn(
            f"The weights in {file} fit, but may compute another function here: {'; '.join(changed)}.",
            stacklevel=1,
        )


def _recipe(checkpoint: Mapping[str, Any], file: Path) -> str:
    """A hash of how the weights were trained, which the seeds of one setting share."""
    settings = {
        key: value
        for key, value in completed(checkpoint["config"]).items()
        if key not in ("seed", "init_from") and not key.startswith("callbacks.") and not is_incidental(key)
    }
    # Each seed has its best step, and stops early at a step of its own.
    stops_early = file.name == "last.ckpt" and settings.get("early_stopping.patience") is not None
    when = file.name if file.name == "best.ckpt" or stops_early else checkpoint["global_step"]
    earlier = checkpoint.get("init_from", {})
    parts = sorted(settings.items()), when, checkpoint.get("fingerprint")
    return hashlib.sha256(repr((parts, earlier.get("recipe", earlier.get("sha256")))).encode()).hexdigest()


def _digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
