"""Deciding whether a run may go on, and from which checkpoint."""

import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from equidyn.config.identity import DATA_PLACES
from equidyn.errors import InputError
from equidyn.files import check_archive, replacing
from equidyn.launch import signals as _slurm
from equidyn.launch.ranks import Finished
from equidyn.runs import (
    CHECKPOINTS,
    META,
    START,
    Mark,
    RunFolder,
    check_unused,
    differences,
    flatten,
    in_use,
    is_held,
    is_stub,
    marks,
    read_settings,
)
from equidyn.training._checkpoints import PREVIOUS, STATE
from equidyn.training._task import Diverged
from equidyn.training._unchanged import check_unchanged

_ASIDE = "set_aside"
_MISSING = "is missing"


@dataclass(frozen=True)
class Earlier:
    """The run that a folder holds."""

    path: Path
    config: dict[str, Any]
    meta: dict[str, Any]


def with_own_run(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, set to resume if SLURM has restarted the job that began this run: it repeats the command."""
    if _slurm.restarts() and not config.get("resume"):
        named = config["run_dir"] is not None
        for path in [Path(config["run_dir"])] if named else sorted(Path("runs").glob("*"), reverse=True):
            try:
                stored, meta = read_settings(path)
            except InputError:  # whatever that is, it is not this job's run
                continue
            if meta.get("slurm_job") == _slurm.job() and _is_as_typed(stored, config):
                return {**config, "resume": True, "run_dir": str(path)}
    return dict(config)


def find_earlier(config: Mapping[str, Any], processes: int, is_locked: bool = False) -> Earlier | None:
    """The run in `run_dir` that `config` may go on with, or None if there is none. Nothing is written."""
    if config["run_dir"] is None:
        if config.get("resume"):
            raise InputError("resume=true needs the run's folder. Add run_dir=<the folder>.")
        return None
    path = Path(config["run_dir"])
    if not is_locked and is_held(path):
        raise in_use(path)
    if is_stub(path):
        return None
    if not (config.get("resume") and (path / META).exists()):
        if config.get("resume") and (path / CHECKPOINTS).is_dir():
            raise InputError(
                f"{path} has no {META}, so it cannot be resumed. Restore it, or choose another run_dir."
            )
        check_unused(path)
        return None

    stored, meta = read_settings(path)
    if meta.get("status") != "finished" and meta.get("measurements_only"):
        raise InputError(f"{path} holds a measurement that was cut short. Run its `equidyn measure` again.")
    if meta.get("status") != "finished" and "resumes" not in meta:
        raise InputError(
            f"{path} was begun by an earlier equidyn, whose checkpoints lack the random generators and "
            "the order of the data, so it cannot be resumed. It was left as it is, and can still be loaded "
            "and measured. Train it again in another run_dir."
        )
    changed = differences(stored, config)
    if meta.get("processes", 1) != processes:
        changed.append(
            f"trainer.devices x trainer.num_nodes was {meta.get('processes', 1)} and is now {processes}"
        )
    if changed:
        more = f"; and {len(changed) - 8} more" if len(changed) > 8 else ""
        raise InputError(
            f"{path} holds another run, which was left as it is: {'; '.join(changed[:8])}{more}. To go on "
            "with that run, give only run_dir and resume=true. For a new one, choose another run_dir."
        )
    earlier = Earlier(path, stored, meta)
    is_over = meta.get("status") == "finished" or meta.get("diverged")
    if is_over and _is_as_typed(stored, config):  # data in another place is compared by `check_data`
        check_unchanged([(config, meta)])
        _check_not_over(earlier)
    return earlier


def check_data(earlier: Earlier, config: Mapping[str, Any], fingerprint: str) -> None:
    if (stored := earlier.meta["data"]["fingerprint"]) != fingerprint:
        raise InputError(
            f"The data has changed: {earlier.path} was trained on the fingerprint {stored[:12]} (data_dir="
            f"{earlier.config['data_dir']}), and data_dir={config['data_dir']} now gives {fingerprint[:12]}. "
            "The run was left as it is. Point to the same data, or choose another run_dir."
        )
    _check_not_over(earlier)


def reopen(earlier: Earlier, circumstances: Mapping[str, Any]) -> tuple[RunFolder, dict[str, Any] | None]:
    """The folder, taken back to its latest usable checkpoint, and that checkpoint if there is one."""
    path, resumes = earlier.path, earlier.meta["resumes"]
    checkpoint = _latest_checkpoint(earlier)
    for part in ("versions", "hardware"):
        old, new = earlier.meta[part], circumstances[part]
        keys = ("equidyn", "torch") if part == "versions" else ("cpu_capability", "threads", "device")
        if changes := [f"{key} was {old[key]} and is now {new[key]}" for key in keys if old[key] != new[key]]:
            warnings.warn(f"Rounding may differ from an unbroken run's: {'; '.join(changes)}.", stacklevel=1)
    resume = {"step": checkpoint["global_step"] if checkpoint else 0, **circumstances}
    meta = {key: value for key, value in earlier.meta.items() if key != "error"}
    meta |= {"resumes": [*resumes, resume], "slurm_job": _slurm.job()}
    mark = checkpoint[STATE]["mark"] if checkpoint else START
    return RunFolder.reopen(path, meta, mark, path / _ASIDE / "lines.txt"), checkpoint


def _is_as_typed(stored: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Whether `config` is that run, with its data in the same place."""
    old, new = flatten(stored), flatten(config)
    return not differences(stored, config) and all(old.get(key) == new.get(key) for key in DATA_PLACES)


def _check_not_over(earlier: Earlier) -> None:
    if earlier.meta.get("status") == "finished":
        raise Finished(earlier.path)
    if earlier.meta.get("diverged"):
        cause = earlier.meta["error"].partition(": ")[2]
        raise Diverged(f"{earlier.path} would end as it did before, so it was left as it is. {cause}")


def _latest_checkpoint(earlier: Earlier) -> dict[str, Any] | None:
    """The content of last.ckpt. If that is of no use, it is set aside and the best other takes its place."""
    path, reachable = earlier.path, marks(earlier.path)
    last = path / CHECKPOINTS / "last.ckpt"
    found = _read(last, earlier, reachable)
    if isinstance(found, dict):
        return found
    scheduled = [file for file in last.parent.glob("step_*.ckpt") if file.stem[5:].isdigit()]
    scheduled.sort(key=lambda file: int(file.stem[5:]), reverse=True)
    usable: list[tuple[Path, Any]] = []
    for files in ([path / PREVIOUS], scheduled):
        contents = ((file, _read(file, earlier, reachable)) for file in files)
        usable += islice((pair for pair in contents if isinstance(pair[1], dict)), 1)
    file, content = max(usable, key=lambda pair: pair[1]["global_step"], default=(None, None))
    if last.exists():
        aside = path / _ASIDE / f"last.ckpt.{len(earlier.meta['resumes']) + 1}"
        aside.parent.mkdir(exist_ok=True)
        last.replace(aside)
        found = f"{found}, and was moved to {aside}"
    if file is not None or found != _MISSING:
        step = content["global_step"] if content else 0
        warnings.warn(
            f"{last} {found}. The run goes on from step {step}, and repeats the rest.", stacklevel=1
        )
    if file is not None:
        last.parent.mkdir(exist_ok=True)
        with replacing(last) as scratch:
            shutil.copyfile(file, scratch)
    return content


def _read(file: Path, earlier: Earlier, reachable: set[Mark]) -> Any:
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
    if not isinstance(content, dict) or STATE not in content or content.get("config") != earlier.config:
        return "is not a checkpoint that this run can go on from"
    if content[STATE]["mark"] not in reachable:
        return "follows lines of metrics.jsonl that are now damaged or missing"
    return content
