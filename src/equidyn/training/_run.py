"""The order of work in a run. Whatever can be refused is refused before the run folder is made."""

import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer, seed_everything
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from equidyn import provenance
from equidyn.data import Splits
from equidyn.errors import check_integer
from equidyn.models import build_network
from equidyn.runs import RunFolder, check_unused, flatten, fresh_folder
from equidyn.targets import bind
from equidyn.training._checkpoints import Checkpoints
from equidyn.training._loggers import FolderLogger, close_mirror, mirror_logger
from equidyn.training._measuring import plan_probes
from equidyn.training._scores import ScoreKeeper
from equidyn.training._tasks import Task, build_task
from equidyn.training._trainer import build_trainer, check_validation_interval


def train(config: Mapping[str, Any]) -> Path:
    """Train, measure and test as the resolved `config` says. Returns the run folder."""
    check_integer("seed", config["seed"], least=0, most=2**32 - 1)
    check_integer("batch_size", config["batch_size"])
    if config["run_dir"] is not None:
        check_unused(Path(config["run_dir"]))

    seed_everything(config["seed"], verbose=False)
    network = build_network(config["model"], config["task"])
    config = dict(config)
    task = build_task(network, config)
    probes = {plan.name: plan.callback() for plan in plan_probes(config["callbacks"], task)}
    checkpoints = Checkpoints(config["checkpoint_every_n_steps"])
    trainer = build_trainer(
        config["trainer"], [ScoreKeeper(), *probes.values(), checkpoints], config["model"]["name"]
    )
    splits: Splits = bind(config["data"], "data")(Path(config["data_dir"]))
    task.adapt_to(splits)
    check_validation_interval(trainer, math.ceil(len(splits.train) / config["batch_size"]))
    with torch.no_grad():
        network.eval()(splits.train.tensors[0][:1])  # a layout that does not fit the data fails here
    network.train()

    run_dir = Path(config["run_dir"] or fresh_folder(config))
    config["run_dir"] = str(run_dir)
    mirror = mirror_logger(config["logger"], run_dir)
    meta = _meta(task, splits, trainer)
    folder = RunFolder(run_dir, config, meta)
    checkpoints.folder = folder.checkpoints
    trainer.loggers = [FolderLogger(folder), *([mirror] if mirror else [])]
    source = splits.facts.get("source", config["data_dir"])
    print(
        f"Training {config['model']['name']} ({meta['model']['parameters']:,} parameters) "
        f"on {len(splits.train):,} examples from {source}, into {run_dir}",
        file=sys.stderr,
    )

    outcome: dict[str, Any] = {"status": "finished"}
    start = time.monotonic()
    try:
        if mirror:
            mirror.log_hyperparams(flatten(config))
        _fit_and_test(trainer, task, splits, config)
    except BaseException as error:
        # Lightning turns Ctrl-C and SIGTERM into exits with the statuses 1 and 0.
        if isinstance(error, KeyboardInterrupt | SystemExit):
            outcome = {"status": "interrupted"}
            raise SystemExit(143 if isinstance(error, SIGTERMException) else 130) from None
        outcome = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
        raise
    finally:
        sets = {name: {"mode": probe.mode, "indices": probe.indices} for name, probe in probes.items()}
        folder.record(**outcome, seconds=round(time.monotonic() - start, 1), measuring_sets=sets)
        close_mirror(mirror, succeeded=outcome["status"] == "finished")
    return run_dir


def _fit_and_test(trainer: Trainer, task: Task, splits: Splits, config: Mapping[str, Any]) -> None:
    # Seeding again makes dropout independent of whether the data was cached. The order of the data has
    # a generator of its own, so every model sees the same batches.
    seed_everything(config["seed"], verbose=False)
    order = torch.Generator().manual_seed(config["seed"])
    train = DataLoader(splits.train, config["batch_size"], shuffle=True, generator=order)
    trainer.fit(task, train, DataLoader(splits.val, config["batch_size"]))
    trainer.test(task, DataLoader(splits.test, config["batch_size"]), verbose=False)


def _meta(task: Task, splits: Splits, trainer: Trainer) -> dict[str, Any]:
    sizes = {"train": len(splits.train), "val": len(splits.val), "test": len(splits.test)}
    return {
        **provenance.circumstances(trainer.strategy.root_device),
        "data": {"fingerprint": splits.fingerprint(), "examples": sizes, **splits.facts},
        "model": {
            "parameters": sum(parameter.numel() for parameter in task.parameters()),
            "hidden_channels": [layer.out_type.size for layer in task.network.convolutions[:-1]],
        },
    }
