"""`equidyn measure`: from its arguments, and a checkpoint's own config, to the config to measure with."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from equidyn.config.compose import Composer, resolve_config, split_override, stored_with, typed_path
from equidyn.config.limits import check_counts
from equidyn.config.targets import check_trusted
from equidyn.config.yaml_files import choices
from equidyn.errors import InputError, MeasurementError, check_choice, nearest
from equidyn.launch.process import keep_freed_memory, quiet_lightning

_DATA_FILES = ("data.path", "data.labels")
KEYS = (
    "ckpt_path",
    "batch_size",
    "callbacks",
    "data_dir",
    *_DATA_FILES,
    "run_dir",
    "trainer.accelerator",
    "trainer.devices",
    "trust",
)


def measure(overrides: Sequence[str]) -> None:
    request = Request(overrides)
    from equidyn import training
    from equidyn.plots import measured_values, text_table
    from equidyn.runs import load_runs

    keep_freed_memory()
    quiet_lightning()
    saved = training.find_checkpoints(request.path)
    run_dir, number = training.measure(saved, request.config(saved.config), request.trust)
    runs = load_runs(run_dir)
    rows = runs[(runs["run"] == run_dir.as_posix()) & (runs["measurement"] == number)]
    print(f"\n{text_table(measured_values(rows))}\n\nRun: {run_dir} (measurement {number})")
    if failed := sorted(set(rows["metric"][rows["metric"].str.startswith("failed/")])):
        raise MeasurementError(f"The run records {', '.join(failed)}; the warnings above say why.")


class Request:
    """The arguments, checked as far as they can be without the checkpoint."""

    def __init__(self, overrides: Sequence[str]) -> None:
        typed = dict(map(split_override, overrides))
        for key in typed:
            if key not in KEYS and not key.startswith("callbacks."):
                raise InputError(
                    f"measure has no key {key!r}.{nearest(key, KEYS)} The checkpoint fixes the model and the "
                    f"data; the keys are {', '.join(KEYS)} and callbacks.*."
                )
        if "ckpt_path" not in typed:
            raise InputError(
                "Say what to measure: ckpt_path=<a .ckpt file, the folder of one run, or a W&B artifact>."
            )
        self.path = Path(str(typed_path("ckpt_path", typed.pop("ckpt_path"))))
        trust = typed.pop("trust", "false").lower()
        check_choice("trust", trust, ("true", "false"))
        self.trust = trust == "true"
        if "batch_size" in typed:
            typed.setdefault("callbacks.batch_size", typed.pop("batch_size"))
        self._files = {key: typed_path(key, typed.pop(key)) for key in _DATA_FILES if key in typed}
        self._typed = typed

    def config(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The run's config, with its own callbacks unless it had none, or another group of them is named."""
        overrides = [f"{key}={value}" for key, value in self._typed.items()]
        if stored["experiment"] in choices()["experiment"]:  # it gives the size of the measuring set
            overrides.append(f"experiment={stored['experiment']}")
        fresh, config = resolve_config(overrides), copy.deepcopy(dict(stored))
        own = config["callbacks"]
        sections = {name: section for name, section in own.items() if isinstance(section, dict)}
        keeps = "callbacks" not in self._typed and any(s.get("enabled", True) for s in sections.values())
        config["callbacks"] = copy.deepcopy(fresh["callbacks"]) | own
        for name, section in config["callbacks"].items():
            if isinstance(section, dict) and not keeps:
                section["enabled"] = fresh["callbacks"].get(name, {"enabled": False}).get("enabled", True)
                if "callbacks" in self._typed and name == "hessian":
                    section["bottom"] = section["bottom"] or fresh["callbacks"][name]["bottom"]
        for key in self._typed:
            if key.startswith("callbacks."):
                _copy_entry(key, fresh, config)

        check_trusted(config, self.path, self.trust, typed=self._typed)
        config["run_dir"] = fresh["run_dir"]
        if "data_dir" in self._typed:
            config["data_dir"] = fresh["data_dir"]
        for key, path in self._files.items():
            if config["data"].get(name := key.removeprefix("data.")) is None:
                raise InputError(f"The run of {self.path} has no {key}. Say where its data is with data_dir.")
            config["data"][name] = path
        config["trainer"] |= {key: fresh["trainer"][key] for key in ("accelerator", "devices")}
        check_counts(config)
        return config


def _copy_entry(key: str, source: Mapping[str, Any], target: dict[str, Any]) -> None:
    *sections, last = key.split(".")
    for section in sections:
        source, target = source[section], target.setdefault(section, {})
    target[last] = source[last]


def config_to_repeat(run: Path, overrides: Sequence[str], own_folders: Sequence[Path]) -> dict[str, Any]:
    """The run's own config, but for a fresh folder, outside any sweep, and without a logger."""
    from equidyn.runs import META, is_incidental, read_settings
    from equidyn.training import as_recorded

    typed = dict(map(split_override, overrides))
    if not (run / META).is_file():
        raise InputError(f"{run} holds no run to repeat: it has no {META}. Name the folder of one run.")
    if changes := [key for key in typed if not is_incidental(key)]:
        raise InputError(
            f"With another {changes[0]} it would be another run. Leave out that key, or --repeat."
        )
    fresh = {"run_dir": "null", "resume": "false", "sweep": "null", "logger": "none"}
    config = stored_with(run, fresh | typed, Composer(own_folders))
    return as_recorded(config, read_settings(run)[1].get("data", {}))


def use_threads_of(run: Path) -> None:
    """Their number changes rounding."""
    import torch

    from equidyn.runs import read_settings

    threads = read_settings(run)[1].get("hardware", {}).get("threads")
    if isinstance(threads, int) and 0 < threads <= 1024:
        torch.set_num_threads(threads)


def comparison(stored: Path, again: Path) -> str:
    from equidyn.plots import Comparison, headlines
    from equidyn.runs import load_runs, metric_differences, read_metrics, read_settings

    found = metric_differences(stored, again)
    recorded = {metric for _, _, metric, _, _ in read_metrics(again)}
    new = sorted(recorded - found.keys())
    note = f"\nOnly the repeat has {len(new)} more, such as {new[0]}." if new else ""
    if not (differing := {metric: size for metric, size in found.items() if size}):
        return f"All {len(found)} metrics are exactly those of {stored}, at every step.{note}"
    shown = [name for name in headlines(Comparison(load_runs(stored))) if name in differing] or [*differing][
        :10
    ]
    lines = [
        f"{len(differing)} of {len(found)} metrics differ from those of {stored}. Relative to their size:"
    ]
    lines += [f"  {metric}: {differing[metric]:.2g}" for metric in shown]
    old, now = (read_settings(folder)[1] for folder in (stored, again))
    for area in ("versions", "hardware", "data"):
        lines += [
            f"{area}.{key} was {old[area][key]} and is now {value}."
            for key, value in now.get(area, {}).items()
            if old.get(area, {}).get(key, value) != value
        ]
    return "\n".join(lines) + note


def report(paths: Sequence[str], out: Path) -> None:
    from equidyn.plots import Comparison, report_text, write_report
    from equidyn.runs._load import read_runs

    runs = Comparison(read_runs(paths, keep_empty=True))
    page = write_report(runs, out)
    print(f"{report_text(runs)}\n\nReport: {page}")
    _warn_of_jobs_without_runs({Path(row["run"]).resolve() for row in runs.settings.values()}, paths)


def _warn_of_jobs_without_runs(runs: set[Path], paths: Sequence[str]) -> None:
    """A job that waits in the queue, or failed before its run began, has only its ticket."""
    from equidyn.sweep._job import TICKETS

    roots = [Path(path).expanduser().resolve() for path in paths]
    for sweep in sorted({run.parent for run in runs}):
        jobs = [ticket.stem for ticket in sorted((sweep / TICKETS).glob("*.yaml"))]
        absent = [job for job in jobs if (sweep / job).resolve() not in runs]
        if absent and any(map(sweep.is_relative_to, roots)):
            warnings.warn(
                f"{len(absent)} of the {len(jobs)} jobs in {sweep} have no run, such as {absent[0]}. "
                "The report does not count them. Run the sweep again to see why, and to finish it.",
                stacklevel=1,
            )


def describe_installation() -> str:
    from equidyn import ops, provenance
    from equidyn.models import import_escnn

    try:
        import_escnn()
        steerable = "available"
    except InputError as error:
        steerable = str(error)
    sections = {
        "versions": {name: version or "not installed" for name, version in provenance.versions().items()},
        "kernels": ops.build_info(),
        "extras": {"steerable models": steerable},
    }
    return "\n".join(
        "\n".join([title, *(f"  {name}: {value}" for name, value in facts.items())])
        for title, facts in sections.items()
    )
