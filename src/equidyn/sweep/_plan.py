"""Giving each config of a sweep its folder. A run is known by its config, never by its folder's name."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from equidyn.config.compose import Composer
from equidyn.config.identity import completed
from equidyn.errors import InputError
from equidyn.runs import META, flatten, is_incidental, read_settings
from equidyn.sweep._grid import Grid, digest
from equidyn.sweep._job import TICKETS, Job, read_ticket

_LONGEST_NAME = 120  # bytes; file systems allow 255, and scratch files add to it


def compose_runs(grid: Grid) -> list[tuple[str, dict[str, Any]]]:
    """Each run's label, which holds the values that set it apart, and its config."""
    composer = Composer(grid.own_folders)
    keys = dict.fromkeys(key for run in grid.runs for key in run)
    swept = [key for key in keys if len({run.get(key) for run in grid.runs}) > 1]
    runs = []
    for run in grid.runs:
        try:
            config = composer.resolve(run)
        except InputError as error:
            if not swept:
                raise
            values = " ".join(f"{key}={run[key]}" for key in swept if key in run)
            raise InputError(f"In the run {values}: {error}") from None
        if "resume" in run and not config["resume"]:
            raise InputError("A sweep always resumes. To start afresh, choose another run_dir.")
        if config["run_dir"] is not None:
            warnings.warn("A sweep ignores the run_dir of config files. Type its own.", stacklevel=1)
        shown = {"model": config["model"]["name"]} | {key: run[key] for key in swept if key in run}
        shown.pop("seed", None)
        runs.append((_label(shown | {"seed": config["seed"]}), config))
    return runs


def plan_jobs(runs: Sequence[tuple[str, dict[str, Any]]], folder: Path) -> list[Job]:
    """One job for each distinct config: the one that `folder` has for it, or a new one. Writes nothing."""
    if folder.is_file() or (folder / META).exists():
        raise InputError(f"run_dir {folder} is a file or a single run. Choose a folder for the sweep's runs.")
    flats = [flatten(config) for _, config in runs]
    swept = {key for flat in flats for key in flat if flat[key] != flats[0].get(key)}
    earlier = _earlier_jobs(folder)
    taken = {name: _identity(job.config, swept) for name, job in earlier.items()}
    alike = defaultdict(list)
    for name, identity in taken.items():
        alike[identity].append(name)
    names = {}

    jobs: dict[str, Job] = {}
    for label, config in runs:
        identity = _identity(config, swept)
        if identity in alike:  # several, if an earlier command swept a key that makes no other run here
            items = flatten(config).items()
            names[identity] = min(
                alike[identity], key=lambda name: len(items - flatten(earlier[name].config).items())
            )
        elif identity not in names:
            names[identity] = _free_name(label, identity, taken, folder)
            taken[names[identity]] = identity
        name = names[identity]
        placed = {
            "run_dir": str(folder / name),
            "resume": True,
            "sweep": config["sweep"] or folder.resolve().name,
        }
        jobs[name] = Job(config | placed, earlier[name].slurm_id if name in earlier else None)

    if len(jobs) < len(runs):
        warnings.warn(f"{len(runs) - len(jobs)} of the runs repeat another, and are left out.", stacklevel=1)
    begun = {name for name in earlier if (folder / name).is_dir()}
    if others := sorted(begun - jobs.keys()):
        warnings.warn(
            f"{folder} also holds {len(others)} runs with other settings, such as {others[0]}. "
            "They are left as they are, and a report of the folder includes them.",
            stacklevel=1,
        )
    return list(jobs.values())


def _earlier_jobs(folder: Path) -> dict[str, Job]:
    """By name. A job that waits in the queue has only its ticket, and a run that was copied here has none."""
    jobs = {}
    for ticket in sorted((folder / TICKETS).glob("*.yaml")):
        content = read_ticket(ticket)
        jobs[ticket.stem] = Job(content["config"], content["slurm_id"])
    for meta in sorted(folder.glob(f"*/{META}")):
        with suppress(InputError):  # a damaged run keeps its name, and training says what is wrong
            config = read_settings(meta.parent)[0]
            jobs.setdefault(meta.parent.name, Job(config)).config = config
    return dict(sorted(jobs.items(), key=lambda item: not (folder / item[0]).is_dir()))


def _identity(config: Mapping[str, Any], swept: Collection[str]) -> frozenset[tuple[str, Any]]:
    """What a resumed run must keep, and what tells this sweep's runs apart."""
    flat = completed(config)
    if isinstance(devices := flat.get("trainer.devices"), tuple) and "trainer.devices" not in swept:
        flat["trainer.devices"] = len(devices)
    if flat.get("trainer.num_nodes") == 1:
        del flat["trainer.num_nodes"]
    kept = {"data.path", "data.labels", "trainer.devices", "trainer.num_nodes", *swept}
    return frozenset(
        (key, value)
        for key, value in flat.items()
        if value is not None and (key in kept or not is_incidental(key))
    )


def _free_name(
    label: str, identity: frozenset[Any], taken: Mapping[str, frozenset[Any]], folder: Path
) -> str:
    def is_free(name: str) -> bool:
        return name not in taken and not (folder / name).exists()

    name, mark = _safe(label), digest(sorted(map(repr, identity)))
    if name in taken:  # say how this run differs from the one that came first
        name = _safe(f"{label},{_label(dict(sorted(identity - taken[name])))}".rstrip(","))
    if len(name.encode()) > _LONGEST_NAME or not is_free(name):
        name = f"{name.encode()[:_LONGEST_NAME].decode(errors='ignore')},{mark}"
    return name


def _label(values: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={value}" for key, value in values.items())


def _safe(name: str) -> str:
    """Without the signs that a shell or a file system would act on."""
    return re.sub(r"[^\w.,=+-]+", "_", name)
