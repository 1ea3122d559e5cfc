"""Arguments in, an exit status out."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from equidyn.cli._config import choices, resolve_config
from equidyn.cli._measure import KEYS, Request
from equidyn.errors import InputError, MeasurementError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 2 for bad input, or 1 for a run that could not go on."""
    parser = _parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown and arguments.command not in ("train", "measure"):
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            if arguments.command == "train":
                _train([*unknown, *arguments.overrides], arguments.print_config)
            elif arguments.command == "measure":
                _measure([*unknown, *arguments.overrides])
            elif arguments.command == "report":
                _report(arguments.runs, arguments.out)
            else:
                from equidyn.cli._info import describe_installation

                print(describe_installation())
    except (InputError, MeasurementError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


def _parser() -> argparse.ArgumentParser:
    options = "\n".join(f"{group}: {', '.join(names)}" for group, names in choices().items())
    parser = argparse.ArgumentParser(
        prog="equidyn",
        description="Measure how symmetry in a network changes its training.",
        epilog=options,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="train and measure one model",
        epilog=f"example: equidyn train experiment=smoke model=group seed=1\n\n{options}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    train.add_argument("overrides", nargs="*", metavar="key=value")
    train.add_argument("--print-config", action="store_true", help="show every key and its value, and stop")
    measure = commands.add_parser(
        "measure",
        help="measure a checkpoint, or all of a run's, and add the results to the run",
        epilog="example: equidyn measure ckpt_path=runs/group callbacks=none callbacks.trace.enabled=true\n\n"
        f"keys: {', '.join(KEYS)}, callbacks.*",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    measure.add_argument("overrides", nargs="*", metavar="key=value")
    report = commands.add_parser("report", help="compare runs in figures and a table")
    report.add_argument("runs", nargs="+", metavar="RUNS", help="run folders, or folders of them")
    report.add_argument("--out", type=Path, default=Path("reports"), metavar="DIR", help="default: reports")
    commands.add_parser("info", help="show versions, kernels and extras")
    return parser


def _train(overrides: Sequence[str], print_config: bool) -> None:
    config = resolve_config(overrides)
    if print_config:
        import yaml

        print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), end="")
        return
    from equidyn.cli._process import keep_freed_memory, quiet_lightning
    from equidyn.plots import final_metrics, text_table
    from equidyn.runs import load_runs
    from equidyn.training import train

    keep_freed_memory()
    quiet_lightning()
    run_dir = train(config)
    print(f"\n{text_table(final_metrics(load_runs(run_dir)))}\n\nRun: {run_dir}")


def _measure(overrides: Sequence[str]) -> None:
    request = Request(overrides)
    from equidyn.cli._process import keep_freed_memory, quiet_lightning
    from equidyn.plots._table import measured_values, text_table
    from equidyn.runs import load_runs
    from equidyn.training import find_checkpoints, measure

    keep_freed_memory()
    quiet_lightning()
    saved = find_checkpoints(request.path)
    run_dir, number = measure(saved, request.config(saved.config), request.trust)
    runs = load_runs(run_dir)
    rows = runs[(runs["run"] == run_dir.as_posix()) & (runs["measurement"] == number)]
    print(f"\n{text_table(measured_values(rows))}\n\nRun: {run_dir} (measurement {number})")
    if failed := sorted(set(rows["metric"][rows["metric"].str.startswith("failed/")])):
        raise MeasurementError(f"The run records {', '.join(failed)}; the warnings above say why.")


def _report(paths: Sequence[str], out: Path) -> None:
    from equidyn.plots import final_metrics, text_table, write_report
    from equidyn.runs import load_runs

    runs = load_runs(paths)
    page = write_report(runs, out)
    print(f"{text_table(final_metrics(runs))}\n\nReport: {page}")
