"""Measuring checkpoints. Whatever can be refused is refused before anything is written."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from equidyn import provenance
from equidyn.callbacks import draw_objective
from equidyn.data import Splits
from equidyn.errors import InputError
from equidyn.models import load_model, read_checkpoint
from equidyn.monitor import run_probes
from equidyn.objective import Objective
from equidyn.runs import META, Measurement, RunFolder, check_unused, fresh_folder, read_metrics, read_settings
from equidyn.targets import bind
from equidyn.training._measuring import Plan, plan_probes
from equidyn.training._tasks import Task, build_task
from equidyn.training._trainer import build_trainer


@dataclass(frozen=True)
class Saved:
    """The checkpoints to measure, one a step; the config that they share; and their run, if they have one."""

    files: dict[int, Path]
    config: dict[str, Any]
    run_dir: Path | None


def find_checkpoints(path: Path) -> Saved:
    """A checkpoint file, or all of a run folder's."""
    if path.is_dir() and path.name == "checkpoints" and (path.parent / META).is_file():
        path = path.parent
    if not path.exists():
        raise InputError(f"ckpt_path {path} does not exist. Name a .ckpt file, or the folder of one run.")
    paths = [path] if path.is_file() else sorted(path.glob("checkpoints/*.ckpt"))
    if not paths:
        raise InputError(f"{path} has no checkpoints. Name a .ckpt file, or the folder of one run.")
    folder = path.absolute().parent.parent if path.is_file() else path
    config = read_settings(folder)[0] if (folder / META).is_file() else None
    run_dir, files = None if config is None else folder, {}
    for file in paths:
        content = read_checkpoint(file)
        if config is not None and content["config"] != config:
            if not path.is_file():
                raise InputError(f"{file} has another config than its run. Move it, or measure it alone.")
            run_dir = None
        config = content["config"]
        files[content["global_step"]] = file
    assert config is not None
    return Saved(dict(sorted(files.items())), config, run_dir)


def measure(saved: Saved, config: Mapping[str, Any], trust: bool) -> tuple[Path, int]:
    """Run `config["callbacks"]` on each checkpoint. Returns the run folder, and the measurement's number.

    The results go to a new run in `config["run_dir"]` if that is set, and otherwise to the checkpoints' own.
    """
    if config["run_dir"] is not None:
        check_unused(Path(config["run_dir"]))
    device = build_trainer(config["trainer"], [], "").strategy.root_device
    task = build_task(load_model(next(iter(saved.files.values())), trust=trust), config).to(device).train()
    plans = plan_probes(config["callbacks"], task)
    if not plans:
        raise InputError("No probe is enabled. Add callbacks=default, or callbacks.hessian.enabled=true.")
    splits: Splits = bind(config["data"], "data")(Path(config["data_dir"]))
    data = {"fingerprint": splits.fingerprint()}
    if saved.run_dir and read_settings(saved.run_dir)[1]["data"]["fingerprint"] != data["fingerprint"]:
        warnings.warn(
            f"The data in {config['data_dir']} is not, to the bit, what this run was trained on. "
            "The results are kept apart. Set data_dir to the run's own data to measure on that.",
            stacklevel=1,
        )

    loader, objectives, sets = DataLoader(splits.train, config["batch_size"]), [], {}
    for plan in plans:
        make = partial(_objective, task, plan)
        objective, indices = draw_objective(loader, make, plan.examples, plan.batch_size, plan.seed)
        objectives.append(objective)
        sets[plan.name] = {"mode": plan.mode, "indices": indices}

    facts = provenance.circumstances(device) | {"data": data}
    folder = saved.run_dir if config["run_dir"] is None else None
    epochs = {step: epoch for step, epoch, *_ in read_metrics(folder)} if folder else {}
    if folder is None:
        folder = Path(config["run_dir"] or fresh_folder(config))
        RunFolder(folder, {**config, "run_dir": str(folder)}, facts).record(status="finished")
    files = {str(step): str(file) for step, file in saved.files.items()}
    record = facts | {"checkpoints": files, "callbacks": config["callbacks"], "measuring_sets": sets}
    measurement = Measurement(folder, record)
    for step, file in saved.files.items():
        print(f"Measuring {file} (step {step}): {', '.join(sets)}", file=sys.stderr)
        content = read_checkpoint(file)
        if content["global_step"] != step:
            warnings.warn(f"{file} was replaced by a run that is still going, and is left out.", stacklevel=1)
            continue
        task.load_state_dict(content["state_dict"])
        optimizer = task.build_optimizer()
        optimizer.load_state_dict(content["optimizer_states"][0])
        for plan, objective in zip(plans, objectives, strict=True):
            objective.optimizer = optimizer
            metrics = plan.named(run_probes(objective, [plan.probe], step))
            measurement.append(step, epochs.get(step, content["epoch"]), metrics)
    return folder, measurement.number


def _objective(task: Task, plan: Plan, batches: Sequence[Sequence[Tensor]], sizes: list[int]) -> Objective:
    weights = next(task.parameters())

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(weights if torch.is_floating_point(tensor) else weights.device)

    return Objective(
        task,
        plan.loss_fn,
        [list(map(moved, batch)) for batch in batches],
        mode=plan.mode,
        sizes=sizes,
        seed=plan.seed,
        accumulate=task.config["trainer"].get("accumulate_grad_batches", 1),
    )
