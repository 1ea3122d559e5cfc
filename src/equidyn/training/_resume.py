"""Choosing the checkpoint that a run goes on from, also where it has been made longer.

The last step of a run differs from that step of a longer one: it is always validated and measured, which
early stopping, best.ckpt and a plateau scheduler see, and which advances the random generators. So a run
that could be made longer also saves itself just before that step, and the longer one goes on from there.
"""

import os
import shutil
import warnings
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from equidyn.config.length import equal_but_for_length, length_of
from equidyn.files import check_archive, replacing
from equidyn.runs import CHECKPOINTS, Mark, marks
from equidyn.training._callbacks import BEFORE_END, RESUME

PREVIOUS = ".previous.ckpt"
"""In the folder of an unfinished run: what last.ckpt was before, in case that is damaged."""

ASIDE = "set_aside"

_MISSING = "is missing"
_ENDED = "is from the end of the shorter run"


def latest_checkpoint(path: Path, config: Mapping[str, Any], attempt: int) -> dict[str, Any] | None:
    """The content of last.ckpt. If that is of no use, it is set aside and the best other takes its place.

    Args:
        path: The run folder.
        config: As in its config.yaml.
        attempt: The number of this resume, to name what is set aside.
    """
    last, reachable = path / CHECKPOINTS / "last.ckpt", marks(path)
    found = _read(last, config, reachable)
    if isinstance(found, dict):
        return found
    before_end = last.parent / BEFORE_END / "last.ckpt"
    scheduled = [file for file in last.parent.glob("step_*.ckpt") if file.stem[5:].isdigit()]
    scheduled.sort(key=lambda file: int(file.stem[5:]), reverse=True)
    usable: list[tuple[Path, Any]] = []
    for files in ([before_end], [path / PREVIOUS], scheduled):
        contents = ((file, _read(file, config, reachable)) for file in files)
        usable += islice((pair for pair in contents if isinstance(pair[1], dict)), 1)
    file, content = max(usable, key=lambda pair: pair[1]["global_step"], default=(None, None))
    is_expected = (found, file) in ((_MISSING, None), (_ENDED, before_end))
    if last.exists():
        aside = path / ASIDE / f"last.ckpt.{attempt}"
        aside.parent.mkdir(exist_ok=True)
        last.replace(aside)
        found = f"{found}, and was moved to {aside}"
    if not is_expected:
        step = content["global_step"] if content else 0
        warnings.warn(
            f"{last} {found}. The run goes on from step {step}, and repeats the rest.", stacklevel=1
        )
    if file is not None:
        last.parent.mkdir(exist_ok=True)
        with replacing(last) as scratch:
            shutil.copyfile(file, scratch)
    return content


def _read(file: Path, config: Mapping[str, Any], reachable: set[Mark]) -> Any:
    """The checkpoint, or the reason why the run cannot go on from it."""
    try:
        check_archive(file)
        content = torch.load(file, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        return _MISSING
    except (OSError, MemoryError):  # no fault of the file's
        raise
    except Exception:  # torch has no one type for a file that it cannot read
        return "is damaged"
    if not (
        isinstance(content, dict) and RESUME in content and equal_but_for_length(content["config"], config)
    ):
        return "is not a checkpoint that this run can go on from"
    if length_of(content["config"]) != length_of(config) and _is_at_planned_end(content):
        return _ENDED
    if content[RESUME]["mark"] not in reachable:
        return "follows lines of metrics.jsonl that are now damaged or missing"
    return content


def _is_at_planned_end(checkpoint: Mapping[str, Any]) -> bool:
    """A run that stopped before it would have stopped there at any length."""
    reached = {"max_steps": checkpoint["global_step"], "max_epochs": checkpoint["epoch"]}
    limits = length_of(checkpoint["config"])
    is_trained = checkpoint[RESUME]["places"] is None
    return is_trained and any(limit and 0 < limit <= reached[name] for name, limit in limits.items())


def keep_best_before_end(checkpoints: Path) -> None:
    """Call it before saving into `BEFORE_END`. On a later attempt, best.ckpt may be of the last step."""
    folder = checkpoints / BEFORE_END
    folder.mkdir(exist_ok=True)
    if not (folder / "last.ckpt").exists() and (checkpoints / "best.ckpt").exists():
        link_or_copy(checkpoints / "best.ckpt", folder / "best.ckpt")


def forget_earlier_end(path: Path, config: Mapping[str, Any]) -> None:
    """Once `latest_checkpoint` has chosen: take best.ckpt back to before the shorter run's last step."""
    folder, best = path / CHECKPOINTS / BEFORE_END, path / CHECKPOINTS / "best.ckpt"
    saved = _read(folder / "last.ckpt", config, marks(path))
    if not isinstance(saved, dict) or length_of(saved["config"]) == length_of(config):
        return
    if (folder / "best.ckpt").exists():
        link_or_copy(folder / "best.ckpt", best)
    else:
        best.unlink(missing_ok=True)
    (folder / "last.ckpt").unlink()  # first, so that a kill cannot leave it without its best.ckpt
    shutil.rmtree(folder)


def link_or_copy(path: Path, copy: Path) -> None:
    """Give the present content of `path` a second name."""
    with replacing(copy) as scratch:
        try:
            os.link(path, scratch)
        except OSError:  # not every file system has hard links
            shutil.copyfile(path, scratch)
