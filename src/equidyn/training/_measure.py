"""Measuring checkpoints. Whatever can be refused is refused before anything is written."""

import json
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from equidyn import provenance
from equidyn.callbacks import draw_objective
from equidyn.config import differences, upgrade, validate
from equidyn.config.length import equal_but_for_length
from equidyn.config.targets import check_trusted
from equidyn.errors import InputError, MeasurementError
from equidyn.files import is_disk_full
from equidyn.launch.signals import Interrupted, Signals
from equidyn.models import read_checkpoint, restore_network
from equidyn.monitor import run_probes
from equidyn.nulls import merged
from equidyn.objective import Objective
from equidyn.probes.protocol import Metrics
from equidyn.runs import (
    FORMAT,
    META,
    START,
    Measurement,
    NullWriter,
    RunFolder,
    check_has_weights,
    check_unused,
    fresh_folder,
    holding,
    is_stub,
    read_json,
    read_metrics,
    read_settings,
    remove_stub,
)
from equidyn.training._data import load_splits
from equidyn.training._loggers import ARTIFACT, download_checkpoint
from equidyn.training._memory import fit_probes
from equidyn.training._optimizers import build_optimizer
from equidyn.training._origin import check_not_logged
from equidyn.training._probes import ProbePlan, plan_probes
from equidyn.training._stepping import TRAINING_WEIGHTS, set_parameters
from equidyn.training._tasks import Task, build_task
from equidyn.training._trainer import build_trainer, check_trainer, devices_of


@dataclass(frozen=True)
class SavedCheckpoints:
    """The checkpoints to measure, one a step; the config that they share; and their run, if they have one."""

    files: dict[int, Path]
    config: dict[str, Any]
    run_dir: Path | None
    contents: dict[int, Any]


def find_checkpoints(path: str | PathLike[str]) -> SavedCheckpoints:
    """A checkpoint file, or all of a run folder's, or a W&B artifact if there is no file of that name."""
    check_has_weights(path := Path(path).expanduser())
    if not path.exists() and ARTIFACT.fullmatch(path.as_posix()) and path.suffix != ".ckpt":
        return _fetch(path.as_posix())
    if path.is_dir() and path.name == "checkpoints" and (path.parent / META).is_file():
        path = path.parent
    if not path.exists():
        raise InputError(
            f"ckpt_path {path} does not exist. Name a .ckpt file, the folder of one run, "
            "or a W&B artifact as entity/project/model-id:v3."
        )
    folder = path.absolute().parent.parent if path.is_file() else path
    check_not_logged(folder, "Load it yourself, and call the probes on an equidyn.Objective.")
    paths = [path] if path.is_file() else sorted(path.glob("checkpoints/*.ckpt"))
    if not paths:
        raise InputError(f"{path} has no checkpoints. Name a .ckpt file, or the folder of one run.")
    config = read_settings(folder)[0] if (folder / META).is_file() else None
    run_dir, files, contents = None if config is None else folder, {}, {}
    for file in paths:
        # The others are replaced while a run goes on, and a mapped file on a network does not survive that.
        content = read_checkpoint(file, lazy=file.stem.startswith("step_"))
        if config is not None and not equal_but_for_length(content["config"], config):
            if not path.is_file():
                raise InputError(f"{file} has another config than its run. Move it, or measure it alone.")
            run_dir = None
        if run_dir is None:
            config = content["config"]
        files[content["global_step"]], contents[content["global_step"]] = file, content
    assert config is not None
    return SavedCheckpoints(dict(sorted(files.items())), config, run_dir, contents)


def _fetch(artifact: str) -> SavedCheckpoints:
    """The download is not kept. The artifact's name, with its version, stands for the file."""
    with tempfile.TemporaryDirectory() as folder:
        file, name = download_checkpoint(artifact, Path(folder))
        try:
            content = read_checkpoint(file)
        except InputError as error:
            raise InputError(str(error).replace(str(file), name)) from None
    step, config = content["global_step"], content["config"]
    if not Path(config["data_dir"]).is_dir():  # another machine's, which is not ours to create
        config = config | {"data_dir": "data"}
    return SavedCheckpoints({step: Path(name)}, config, None, {step: content})


def measure(saved: SavedCheckpoints, config: Mapping[str, Any], trust: bool) -> tuple[Path, int]:
    """Run `config["callbacks"]` on each checkpoint. Returns the run folder, and the measurement's number.

    The results go to a new run in `config["run_dir"]` if that is set, and otherwise to the checkpoints' own.

    Args:
        saved: From `find_checkpoints`.
        config: `saved.config`, with the probes to run under `callbacks`.
        trust: Whether the checkpoint's config may import code from outside equidyn.
    """
    config = upgrade(config)
    validate(config)
    if config["run_dir"] is not None:
        _earlier_attempt(Path(config["run_dir"]), saved, config)
    measurer = _Measurer(saved, config, trust)
    folder = saved.run_dir if config["run_dir"] is None else None
    epochs = _epochs(folder) if folder else {}
    with Signals(), ExitStack() as stack:
        own_run = None
        if folder is None:
            folder = Path(config["run_dir"] or _fresh_folder(config))
            stack.enter_context(holding(folder))
            own_run = _open_run(folder, saved, config, measurer.facts | {"processes": measurer.ranks})
        measurement = Measurement(folder, measurer.record(saved.files))
        stack.enter_context(_marking_the_end(measurement, own_run))
        for step, content in sorted(saved.contents.items()):
            for metrics in measurer.measure(step, measurer.plans):
                measurement.append(step, epochs.get(step, content["epoch"]), metrics)
    return folder, measurement.number


def measure_remaining(folder: Path, config: Mapping[str, Any], trust: bool) -> tuple[int, list[int]]:
    """Measure those checkpoints of a run that have no values yet for these `callbacks` and this data.

    Each checkpoint gets fresh probes and one line, so no value depends on where an attempt was cut short.

    Returns:
        How many were measured, and the numbers of all the run's measurements with these settings.
    """
    saved, config = find_checkpoints(folder), upgrade(config)
    measurer, epochs = _Measurer(saved, config, trust), _epochs(folder)
    with Signals(), FileLock(folder / ".measuring.lock"):
        earlier = _alike_measurements(folder, measurer.record({}))
        done = {step for step, *_, number in read_metrics(folder) if number in earlier}
        files = {step: file for step, file in saved.files.items() if step not in done}
        record = measurer.record(files) | {"resumable": True}
        number = next((n for n, one in earlier.items() if one.get("status", "finished") != "finished"), None)
        measurement: Measurement
        if number is not None:
            record["checkpoints"] = earlier[number]["checkpoints"] | record["checkpoints"]
            measurement = _ContinuedMeasurement(folder, record, number)
        elif files:
            measurement = Measurement(folder, record)
        else:
            return 0, list(earlier)
        with _marking_the_end(measurement, None):
            for step in files:
                fresh = plan_probes(config["callbacks"], measurer.task, measurer.ranks)
                probes = {plan.name: plan.probe for plan in fresh}
                plans = [replace(plan, probe=probes[plan.name]) for plan in measurer.plans]
                line = merged(*measurer.measure(step, plans))
                measurement.append(step, epochs.get(step, saved.contents[step]["epoch"]), line)
    return len(files), [*earlier, measurement.number]


def _alike_measurements(folder: Path, record: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    """By number: the records of those with the same settings, if they have finished or can be continued."""
    found, wanted = {}, _compared(json.loads(json.dumps(record)))
    for file in (folder / "measurements").glob("*.json"):
        if file.stem.isdigit() and file.stat().st_size:  # an empty one has only reserved its number
            earlier = read_json(file)
            is_usable = earlier.get("status", "finished") == "finished" or earlier.get("resumable")
            if is_usable and _compared(earlier) == wanted:
                found[int(file.stem)] = earlier
    return found


def _compared(record: Mapping[str, Any]) -> tuple[Any, ...]:
    """What makes two measurements alike. An older one gets the keys of `callbacks` that were added since."""
    callbacks = upgrade({"model": {}, "callbacks": record.get("callbacks")})["callbacks"]
    return callbacks, record.get("data"), record.get("measuring_sets")


class _ContinuedMeasurement(Measurement):
    """Goes on under the `number` of one that was cut short."""

    def __init__(self, folder: Path, record: Mapping[str, Any], number: int) -> None:
        self.folder, self._record, self.number = folder, dict(record), number
        self._nulls = NullWriter(folder, number)
        self._write(status="running")


def _epochs(folder: Path) -> dict[int, int]:
    return {step: epoch for step, epoch, *_ in read_metrics(folder)}


class _Measurer:
    """The network, the probes and their measuring sets, for the checkpoints of one run. It writes nothing."""

    def __init__(self, saved: SavedCheckpoints, config: Mapping[str, Any], trust: bool) -> None:
        self._saved, self._config = saved, config
        device, (step, file) = _device(config["trainer"]), next(iter(saved.files.items()))
        check_trusted({"optimizer": config["optimizer"]}, file, trust, fix="pass trust=True")
        task = build_task(restore_network(saved.contents[step], file, trust), config).to(device).train()
        self.task, self.ranks = task, saved.contents[step].get("ranks", 1)
        plans = plan_probes(config["callbacks"], task, self.ranks)
        if not plans:
            raise InputError("No probe is enabled. Add callbacks=default, or callbacks.hessian.enabled=true.")
        trained_on = read_settings(saved.run_dir)[1]["data"] if saved.run_dir else saved.contents[step]
        splits = load_splits(config, trained_on)
        data = {"fingerprint": splits.fingerprint()}
        if trained_on.get("fingerprint") not in (None, data["fingerprint"]):  # older checkpoints have none
            path = config["data"].get("path")
            key, place = ("data.path", path) if path else ("data_dir", config["data_dir"])
            warnings.warn(
                f"The data in {place} is not, to the bit, what this run was trained on. "
                f"The results are kept apart. Set {key} to the run's own data to measure on that.",
                stacklevel=1,
            )
        self.plans, self._left_out = fit_probes(plans, task, splits.train, device, self.ranks)
        if not self.plans:
            raise InputError(" ".join(self._left_out.values()))
        for reason in self._left_out.values():
            warnings.warn(reason, stacklevel=1)

        loader = task.measuring_loader(splits.train, augment=self.plans[0].group_order is not None)
        self._objectives, self._sets = {}, {}
        for plan in self.plans:
            make = partial(_objective, task, plan)
            objective, indices = draw_objective(loader, make, plan.examples, plan.batch_size, plan.seed)
            self._objectives[plan.name], self._sets[plan.name] = objective, plan.describe_set(indices)
        self.facts = provenance.circumstances(device) | {"data": data}

    def record(self, files: Mapping[int, Path]) -> dict[str, Any]:
        """For measurements/<n>.json, if these `files` are measured."""
        record = self.facts | {
            "checkpoints": {str(step): str(file) for step, file in files.items()},
            "callbacks": self._config["callbacks"],
            "measuring_sets": self._sets,
        }
        if self._left_out:
            step = min(self._saved.files)
            record["left_out_probes"] = {
                name: {"from_step": step, "reason": reason} for name, reason in self._left_out.items()
            }
        return record

    def measure(self, step: int, plans: Sequence[ProbePlan]) -> Iterator[Metrics]:
        """Each plan's metrics at the checkpoint of `step`, at the weights that training's probes saw."""
        print(f"Measuring {self._saved.files[step]} (step {step}): {', '.join(self._sets)}", file=sys.stderr)
        content = self._saved.contents[step]
        self.task.load_state_dict(content["state_dict"])
        if TRAINING_WEIGHTS in content:
            set_parameters(self.task, content[TRAINING_WEIGHTS])
        optimizer = build_optimizer(self._config["optimizer"], self.task.network)
        optimizer.load_state_dict(content["optimizer_states"][0])
        for plan in plans:
            objective = self._objectives[plan.name]
            objective.optimizer = optimizer
            yield plan.named(run_probes(objective, [plan.probe], step))


@contextmanager
def _marking_the_end(measurement: Measurement, own_run: RunFolder | None) -> Iterator[None]:
    """Only a block that ends well is marked finished. A process that is killed leaves it "running"."""

    def mark(**outcome: Any) -> None:
        measurement.end(**outcome)
        if own_run is not None:
            own_run.record(**outcome)

    try:
        yield
        mark(status="finished")
    except BaseException as error:
        with suppress(OSError):  # on a full disk it stays "running"
            if isinstance(error, KeyboardInterrupt | Interrupted):
                mark(status="interrupted")
            else:
                mark(status="failed", error=f"{type(error).__name__}: {error}")
        if isinstance(error, OSError) and is_disk_full(error):
            raise MeasurementError(
                f"Cannot write into {measurement.folder}: {error.strerror}. Measurement {measurement.number} "
                "is unfinished. Make room, and run the command again."
            ) from None
        raise


def _device(settings: Mapping[str, Any]) -> torch.device:
    """One device, however many the run was trained on."""
    settings = {**settings, "strategy": "auto", "num_nodes": 1, "profiler": None}
    check_trainer(settings)
    # Building a Trainer also makes torch as deterministic as in training.
    if (devices := devices_of(build_trainer(settings))).world_size > 1:
        raise InputError(
            "measure uses one device. Set trainer.devices=1, or name it as in trainer.devices=[2]."
        )
    return devices.local[0]


def _fresh_folder(config: Mapping[str, Any]) -> Path:
    # These are from the checkpoint, and must not steer the folder out of runs/.
    experiment, model = (
        re.sub(r"[^\w.-]", "_", str(n)) for n in (config["experiment"], config["model"]["name"])
    )
    return fresh_folder({"experiment": experiment, "model": {"name": model}})


def _open_run(
    folder: Path, saved: SavedCheckpoints, config: Mapping[str, Any], facts: Mapping[str, Any]
) -> RunFolder:
    """A run that holds only measurements: a new one, or the one that this command began before."""
    meta = {**facts, "measurements_only": True}
    if _earlier_attempt(folder, saved, config):
        return RunFolder.reopen(folder, {"format": FORMAT, **meta}, START, folder / "set_aside" / "lines.txt")
    if is_stub(folder):
        remove_stub(folder)
    return RunFolder(folder, _to_store(folder, saved, config), meta)


def _earlier_attempt(folder: Path, saved: SavedCheckpoints, config: Mapping[str, Any]) -> bool:
    """Whether `folder` holds this very measurement, cut short. Any other run there is refused."""
    if (folder / META).is_file():
        stored, meta = read_settings(folder)
        is_cut_short = meta.get("measurements_only") and meta.get("status") != "finished"
        if is_cut_short and not differences(stored, _to_store(folder, saved, config)):
            return True
        raise InputError(
            f"run_dir {folder} already holds a run, which was left as it is. Choose another run_dir, or "
            "leave run_dir out."
        )
    if not is_stub(folder):
        check_unused(folder)
    return False


def _to_store(folder: Path, saved: SavedCheckpoints, config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, "run_dir": str(folder), "trainer": saved.config["trainer"]}


def _objective(
    task: Task, plan: ProbePlan, batches: Sequence[Sequence[Tensor]], sizes: list[int]
) -> Objective:
    return Objective(
        task,
        plan.loss_fn,
        [task.converted(batch) for batch in batches],
        mode=plan.mode,
        sizes=sizes,
        seed=plan.seed,
        accumulate=task.config["trainer"].get("accumulate_grad_batches", 1),
        check_derivatives=plan.check_derivatives,
        merge_batches=plan.merge_batches,
        cache_bytes=plan.cache_bytes,
    )
