"""The `equidyn` command: its arguments, and `train`, `measure`, `report`, `pack` and `info`.

`train -m` is `equidyn.sweep`. Each command imports what it needs once its arguments have been checked, so
that a mistake is reported quickly.
"""

import argparse
import copy
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from equidyn.config import is_incidental, upgrade, validate
from equidyn.config.compose import Composer, read_value, resolve_config, split_override, typed_path
from equidyn.config.hydra_flags import ConfigView, add_hydra_flags
from equidyn.config.resuming import resolve_resumed
from equidyn.config.targets import check_trusted
from equidyn.config.yaml_files import OWN_FOLDERS, choices, entries, put, search_path
from equidyn.errors import InputError, MeasurementError, check_choice, nearest
from equidyn.launch.process import exit_status, prepare_process

_TRAIN_EXAMPLES = """examples:
  equidyn train experiment=smoke model=group seed=1
  equidyn train run_dir=runs/first resume=true
  equidyn train run_dir=runs/first resume=true trainer.max_steps=5000
  equidyn train init_from=runs/first optimizer.name=muon
  equidyn train --repeat runs/first
  equidyn train -m model=cnn,group seed=0,1,2
  equidyn train -m sweep.yaml hydra/launcher=submitit_slurm hydra.launcher.partition=gpu
  equidyn train -m hydra/sweeper=optuna optimized_metric=val/loss 'optimizer.lr=interval(1e-4,1e-2)'"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `equidyn` command in this process.

    Args:
        argv: The arguments after `equidyn`. The default is those of this process.

    Returns:
        The exit status: 0, 2 for bad input, 1 for a run that could not go on, or 128 plus a signal's number.
    """
    try:
        return exit_status(partial(_dispatch, sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:  # before or after a run, which handles its own
        return 130


def _dispatch(argv: Sequence[str]) -> int | None:
    # --config-dir is read first, so that the help lists the user's own experiments and models.
    config_dir = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    config_dir.add_argument(
        "--config-dir",
        "-cd",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help=f"a folder of your own experiment/, model/ and data/ files; or set {OWN_FOLDERS}",
    )
    # argparse would take Hydra's -c for the start of -cd.
    own_folders = config_dir.parse_known_args([word for word in argv if word != "-c"])[0].config_dir
    parser = _parser(config_dir, own_folders)
    # Overrides that follow an option are left over, as `unknown`.
    arguments, unknown = parser.parse_known_args(argv)
    if unknown and arguments.command not in ("train", "measure"):
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if arguments.command == "train":
        return _dispatch_train([*arguments.overrides, *unknown], arguments)
    if arguments.command == "measure":
        return measure([*arguments.overrides, *unknown], ConfigView.of(arguments))
    if arguments.command == "report":
        report(arguments.runs, arguments.out, arguments.predict, arguments.trust, arguments.data_dir)
    elif arguments.command == "pack":
        pack(arguments.sweep, arguments.out)
    else:
        info()
    return None


def _parser(config_dir: argparse.ArgumentParser, own_folders: Sequence[Path]) -> argparse.ArgumentParser:
    found = choices(search_path(own_folders))
    options = "\n".join(f"{group}: {', '.join(names)}" for group, names in found.items())
    parser = argparse.ArgumentParser(
        prog="equidyn",
        description="Measure how symmetry in a network changes its training.",
        epilog=options,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        parents=[config_dir],
        help="train and measure one model, or with -m a sweep",
        epilog=f"{_TRAIN_EXAMPLES}\n\n{options}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    train.add_argument("overrides", nargs="*", metavar="key=value")
    train.add_argument("--print-config", action="store_true", help="short for --cfg job --resolve")
    add_hydra_flags(train)
    train.add_argument(
        "-m", "--multirun", action="store_true", help="run each combination of key=a,b, or of a sweep file"
    )
    train.add_argument("--dry-run", action="store_true", help="with -m: check and list the runs, and stop")
    train.add_argument(
        "--repeat",
        type=Path,
        metavar="RUN",
        help="train that run's stored config again, and compare the metrics; it may lie in a pack",
    )
    measure = commands.add_parser(
        "measure",
        help="measure a checkpoint, or all of a run's or a sweep's, and add the results to the runs",
        epilog="example: equidyn measure ckpt_path=runs/group callbacks=none callbacks.trace.enabled=true\n\n"
        f"keys: {', '.join(MEASURE_KEYS)}, callbacks.*\n"
        "for a folder of runs: hydra.launcher.n_jobs, hydra.launcher.cpus_per_task",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    measure.add_argument("overrides", nargs="*", metavar="key=value")
    add_hydra_flags(measure)
    report = commands.add_parser("report", help="compare runs in figures and a table")
    report.add_argument(
        "runs", nargs="+", metavar="RUNS", help="run folders, CSVLogger folders, packs, or folders of them"
    )
    report.add_argument("--out", type=Path, default=Path("reports"), metavar="DIR", help="default: reports")
    report.add_argument(
        "--predict", action="store_true", help="store the predictions that runs lack, from their checkpoints"
    )
    report.add_argument("--trust", action="store_true", help="with --predict: a run may import your own code")
    report.add_argument("--data-dir", type=Path, metavar="DIR", help="with --predict: where the data is now")
    pack = commands.add_parser("pack", help="put a sweep into one zip file, without its checkpoints")
    pack.add_argument("sweep", metavar="SWEEP", help="a folder of runs, which stays as it is")
    pack.add_argument("--out", metavar="FILE", help="default: SWEEP.zip")
    commands.add_parser("info", help="show versions, kernels and extras")
    return parser


def _dispatch_train(overrides: Sequence[str], options: argparse.Namespace) -> int | None:
    view = ConfigView.of(options)
    if options.multirun and view:
        raise InputError(
            f"{'--cfg' if options.cfg else '--print-config'} shows one run. For a sweep, use --dry-run."
        )
    if options.dry_run and not options.multirun:
        raise InputError("--dry-run lists a sweep. Add -m, or use --print-config.")
    if options.multirun and options.repeat:
        raise InputError("--repeat trains one run again. Leave out -m.")
    if options.multirun:
        from equidyn.sweep import sweep

        return sweep(overrides, options.config_dir, options.dry_run)
    if options.repeat:
        repeat(options.repeat.expanduser(), overrides, options.config_dir, view)
    else:
        train(overrides, options.config_dir, view)
    return None


_DATA_FILES = ("data.path", "data.labels")
_PATH_KEYS = ("data_dir", *_DATA_FILES, "run_dir")
_DEVICE_KEYS = ("trainer.accelerator", "trainer.devices")
_FOLLOW_TRAINING = {"tracked", "tracked_stability", "tracked_filter", "update"}  # from step to step
MEASURE_KEYS = ("ckpt_path", "batch_size", "callbacks", *_PATH_KEYS, *_DEVICE_KEYS, "trust")


def train(overrides: Sequence[str], own_folders: Sequence[Path], view: ConfigView | None) -> None:
    """Train one run, or resume it, and print its final metrics. With a `view`, only print its config."""
    from equidyn.runs import LOGGED, META, read_settings

    typed, composer = dict(map(split_override, overrides)), Composer(own_folders)
    folder = typed_path("run_dir", typed.get("run_dir", "null"))
    resumes = folder and read_value("resume", typed.get("resume", "false")) is True
    if folder and resumes and all(map(is_incidental, typed)) and not Path(folder, META).is_file():
        raise InputError(
            f"{folder} holds no run to resume: it has no {META}. "
            "Check the path, or add experiment=... to start a run there."
        )
    if folder and resumes and Path(folder, META).is_file():
        stored, meta = read_settings(Path(folder))
        if LOGGED in meta:
            raise InputError(f"RunLogger wrote {folder}. Resume it from your own script.")
        config = resolve_resumed(upgrade(stored), Path(folder, "config.yaml"), typed, composer)
    else:
        config = composer.resolve(typed, interpolated=view is None or view.resolved)
    if view:
        print(view.text(config), end="")
    elif run_dir := _train(config):
        from equidyn.plots import Comparison, report_text
        from equidyn.runs import load_runs

        print(f"\n{report_text(Comparison(load_runs(run_dir)))}\n\nRun: {run_dir}")


def _stored_config(folder: Path, typed: Mapping[str, str], composer: Composer) -> dict[str, Any]:
    from equidyn.runs import read_settings

    return composer.resolve_stored(upgrade(read_settings(folder)[0]), folder / "config.yaml", typed)


def _train(config: Mapping[str, Any]) -> Path | None:
    """Returns the run folder on rank 0, which alone prints."""
    from equidyn import training
    from equidyn.launch.ranks import is_first

    prepare_process()
    run_dir = training.train(config)
    return run_dir if is_first() else None


def repeat(
    stored: Path, overrides: Sequence[str], own_folders: Sequence[Path], view: ConfigView | None
) -> None:
    """Train the config of the run `stored` again, in a fresh folder, and print how the metrics compare."""
    from equidyn.runs import check_repeatable, read_settings

    typed = dict(map(split_override, overrides))
    check_repeatable(stored)
    if changes := [key for key in typed if not is_incidental(key)]:
        raise InputError(
            f"With another {changes[0]} it would be another run. Leave out that key, or --repeat."
        )
    import torch

    from equidyn.training import as_recorded

    meta = read_settings(stored)[1]
    fresh = {"run_dir": "null", "resume": "false", "sweep": "null", "logger": "none"}
    config = as_recorded(_stored_config(stored, fresh | typed, Composer(own_folders)), meta.get("data", {}))
    if view:
        print(view.text(config), end="")
        return
    # The thread count changes rounding, so repeat with the stored one.
    if isinstance(threads := meta.get("hardware", {}).get("threads"), int) and 0 < threads <= 1024:
        torch.set_num_threads(threads)
    if run_dir := _train(config):
        print(f"\n{_describe_repeat(stored, run_dir)}\n\nRun: {run_dir}")


def _describe_repeat(stored: Path, repeated: Path) -> str:
    """Which metrics of two runs differ, and what changed in their versions, hardware or data."""
    from equidyn.plots import Comparison, headlines
    from equidyn.runs import load_runs, metric_differences, read_metrics, read_settings

    differences = metric_differences(stored, repeated)
    added = sorted({metric for _, _, metric, _, _ in read_metrics(repeated)} - differences.keys())
    note = f"\nOnly the repeat has {len(added)} more, such as {added[0]}." if added else ""
    if not (differing := [metric for metric, size in differences.items() if size]):
        return f"All {len(differences)} metrics are exactly those of {stored}, at every step.{note}"
    shown = [name for name in headlines(Comparison(load_runs(stored))) if name in differing] or differing[:10]
    lines = [
        f"{len(differing)} of {len(differences)} metrics differ from those of {stored}. "
        "Relative to their size:",
        *(f"  {metric}: {differences[metric]:.2g}" for metric in shown),
    ]
    old, new = (read_settings(folder)[1] for folder in (stored, repeated))
    for section in ("versions", "hardware", "data", "init_from"):
        lines += [
            f"{section}.{key} was {old[section][key]} and is now {value}."
            for key, value in new.get(section, {}).items()
            if old.get(section, {}).get(key, value) != value
        ]
    return "\n".join(lines) + note


def measure(overrides: Sequence[str], view: ConfigView | None = None) -> int | None:
    """Run probes on a checkpoint, on all of a run's, or on those of many runs, and print what they add."""
    arguments = _MeasureArguments(overrides)
    from equidyn.sweep import measure_runs, runs_below

    if runs_below(arguments.path):
        if view or arguments.has_run_dir:
            raise InputError(
                f"{arguments.path} is a folder of runs, and {'--cfg' if view else 'run_dir'} is for one. "
                "Leave that out, or name one run."
            )
        return measure_runs(arguments.path, arguments.applied_to, arguments.launcher, arguments.trust)
    for key in arguments.launcher:
        raise InputError(f"{key} is for a folder of runs, and {arguments.path} is none. Leave it out.")
    from equidyn import training
    from equidyn.plots import measured_text
    from equidyn.runs import load_runs

    prepare_process()
    checkpoints = training.find_checkpoints(arguments.path)
    config = arguments.applied_to(checkpoints.config)
    if view:
        print(view.text(config), end="")
        return None
    run_dir, number = training.measure(checkpoints, config, arguments.trust)
    runs = load_runs(run_dir)
    rows = runs[(runs["run"] == run_dir.as_posix()) & (runs["measurement"] == number)]
    print(f"\n{measured_text(rows)}\n\nRun: {run_dir} (measurement {number})")
    if failed := sorted(set(rows["metric"][rows["metric"].str.startswith("failed/")])):
        raise MeasurementError(f"The run records {', '.join(failed)}; the warnings above say why.")
    return None


class _MeasureArguments:
    """The overrides of `measure`, checked as far as they can be without the checkpoint."""

    def __init__(self, overrides: Sequence[str]) -> None:
        typed = dict(map(split_override, overrides))
        self.launcher = {key: typed.pop(key) for key in list(typed) if key.startswith(("hydra.", "hydra/"))}
        self.has_run_dir = "run_dir" in typed
        for key in typed:
            if key not in MEASURE_KEYS and not key.startswith("callbacks."):
                raise InputError(
                    f"measure has no key {key!r}.{nearest(key, MEASURE_KEYS)} The checkpoint fixes the "
                    f"model and the data; the keys are {', '.join(MEASURE_KEYS)} and callbacks.*."
                )
        if "ckpt_path" not in typed:
            raise InputError(
                "Say what to measure: ckpt_path=<a .ckpt file, a run or sweep folder, or a W&B artifact>."
            )
        self.path = Path(str(typed_path("ckpt_path", typed.pop("ckpt_path"))))
        trust = typed.pop("trust", "false").lower()
        check_choice("trust", trust, ("true", "false"))
        self.trust = trust == "true"
        if "batch_size" in typed:
            typed.setdefault("callbacks.batch_size", typed.pop("batch_size"))
        self._files = {key: typed_path(key, typed.pop(key)) for key in _DATA_FILES if key in typed}
        self._typed = typed

    def applied_to(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The config to measure with: the run's own probes, unless it had none or `callbacks=` is typed."""
        overrides = [f"{key}={value}" for key, value in self._typed.items()]
        if stored["experiment"] in choices()["experiment"]:  # it gives the size of the measuring set
            overrides.append(f"experiment={stored['experiment']}")
        fresh, config = resolve_config(overrides), copy.deepcopy(upgrade(stored))
        had_probes = any(s.get("enabled", True) for s in config["callbacks"].values() if isinstance(s, dict))
        callbacks = config["callbacks"] = copy.deepcopy(fresh["callbacks"]) | config["callbacks"]
        if "callbacks" in self._typed or not had_probes:  # each probe keeps the run's other settings
            for name, section in callbacks.items():
                if isinstance(section, dict):
                    section["enabled"] = fresh["callbacks"].get(name, {"enabled": False}).get("enabled", True)
        for name in _FOLLOW_TRAINING & callbacks.keys():
            callbacks[name]["enabled"] = False  # unless that is typed
        if callbacks["every_n_steps"] == "auto":  # or a probe would skip work between checkpoints
            callbacks["every_n_steps"] = callbacks["auto_interval"]
        if "callbacks" in self._typed and isinstance(hessian := callbacks.get("hessian"), dict):
            hessian["bottom"] = hessian["bottom"] or fresh["callbacks"]["hessian"]["bottom"]
        values = dict(entries(fresh))
        for key in [key for key in self._typed if key.startswith("callbacks.")]:
            put(config, key, values[key])

        check_trusted(config, self.path, self.trust, typed=self._typed)
        for key in ("run_dir", *_DEVICE_KEYS):  # typed or the default, never the run's
            put(config, key, values[key])
        if "data_dir" in self._typed:
            config["data_dir"] = fresh["data_dir"]
        for key, path in self._files.items():
            if config["data"].get(name := key.removeprefix("data.")) is None:
                raise InputError(f"The run of {self.path} has no {key}. Say where its data is with data_dir.")
            config["data"][name] = path
        validate(config)
        return config


def report(
    paths: Sequence[str], out: Path, predict: bool = False, trust: bool = False, data_dir: Path | None = None
) -> None:
    """Write the figures and tables that compare runs into `out`, and print the main table."""
    from equidyn.plots import (
        Comparison,
        folders_without_samples,
        missing_predictions,
        report_text,
        write_report,
    )
    from equidyn.runs import read_runs

    if (trust or data_dir) and not predict:
        raise InputError("--trust and --data-dir say how to make missing predictions. Add --predict.")
    runs = Comparison(read_runs(paths, keep_empty=True))
    if predict:
        _store_predictions(folders_without_samples(runs), trust, data_dir)
    page = write_report(runs, out)
    print(f"{report_text(runs)}\n\nReport: {page}")
    if not predict and (note := missing_predictions(runs)):
        print(note, file=sys.stderr)
    _warn_of_jobs_without_runs({Path(row["run"]).resolve() for row in runs.settings.values()}, paths)


def pack(sweep: str, out: str | None) -> None:
    """Write the runs of `sweep` into one file."""
    from equidyn.runs import find_runs, pack_runs

    packed = pack_runs(sweep, out)
    print(
        f"Packed {packed.runs} runs into {packed.path} ({packed.path.stat().st_size / 1e6:.2f} MB), without "
        f"{packed.checkpoints} checkpoint files. {sweep} is as it was."
    )
    _warn_of_jobs_without_runs({Path(run).resolve() for run in find_runs([sweep])}, [sweep])


def _store_predictions(folders: Sequence[Path], trust: bool, data_dir: Path | None) -> None:
    """A run that cannot have one keeps no other from it, nor the report from being written."""
    from equidyn.training import write_sample

    prepare_process()
    for folder in folders:
        try:
            write_sample(folder, trust, data_dir and data_dir.expanduser())
        except InputError as error:
            warnings.warn(f"{folder} gets no prediction. {error}", stacklevel=1)


def _warn_of_jobs_without_runs(runs: set[Path], paths: Sequence[str]) -> None:
    """A job that waits in the queue, or failed before its run began, has a job file but no run folder."""
    from equidyn.sweep import job_files

    roots = [Path(path).expanduser().resolve() for path in paths]
    for sweep in sorted({run.parent for run in runs}):
        jobs = [file.stem for file in job_files(sweep)]
        absent = [job for job in jobs if (sweep / job).resolve() not in runs]
        if absent and any(map(sweep.is_relative_to, roots)):
            warnings.warn(
                f"{len(absent)} of the {len(jobs)} jobs in {sweep} have no run, such as {absent[0]}. "
                "They are not counted. Run the sweep again to see why, and to finish it.",
                stacklevel=1,
            )


def info() -> None:
    """Print the versions, the compiled kernels, and whether the steerable models can be built."""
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
    for title, facts in sections.items():
        print(title, *(f"  {name}: {value}" for name, value in facts.items()), sep="\n")
