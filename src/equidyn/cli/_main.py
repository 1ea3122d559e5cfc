"""Parsing the command line, and turning a command's outcome into an exit status."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from equidyn.cli import _commands
from equidyn.config.yaml_files import OWN_FOLDERS, choices, search_path
from equidyn.errors import InputError
from equidyn.launch.process import exit_status

_TRAIN_EXAMPLES = """examples:
  equidyn train experiment=smoke model=group seed=1
  equidyn train run_dir=runs/first resume=true
  equidyn train --repeat runs/first
  equidyn train -m model=cnn,group seed=0,1,2
  equidyn train -m sweep.yaml hydra/launcher=submitit_slurm hydra.launcher.partition=gpu"""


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
    parser = _parser(config_dir, config_dir.parse_known_args(argv)[0].config_dir)
    # Overrides that follow an option are left over, as `unknown`.
    arguments, unknown = parser.parse_known_args(argv)
    if unknown and arguments.command not in ("train", "measure"):
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if arguments.command == "train":
        return _train([*arguments.overrides, *unknown], arguments)
    if arguments.command == "measure":
        _commands.measure([*arguments.overrides, *unknown])
    elif arguments.command == "report":
        _commands.report(arguments.runs, arguments.out)
    else:
        _commands.info()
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
    train.add_argument("--print-config", action="store_true", help="show every key and its value, and stop")
    train.add_argument(
        "-m", "--multirun", action="store_true", help="run each combination of key=a,b, or of a sweep file"
    )
    train.add_argument("--dry-run", action="store_true", help="with -m: check and list the runs, and stop")
    train.add_argument(
        "--repeat",
        type=Path,
        metavar="RUN",
        help="train that run's stored config again, and compare the metrics",
    )
    measure = commands.add_parser(
        "measure",
        help="measure a checkpoint, or all of a run's, and add the results to the run",
        epilog="example: equidyn measure ckpt_path=runs/group callbacks=none callbacks.trace.enabled=true\n\n"
        f"keys: {', '.join(_commands.MEASURE_KEYS)}, callbacks.*",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    measure.add_argument("overrides", nargs="*", metavar="key=value")
    report = commands.add_parser("report", help="compare runs in figures and a table")
    report.add_argument("runs", nargs="+", metavar="RUNS", help="run folders, or folders of them")
    report.add_argument("--out", type=Path, default=Path("reports"), metavar="DIR", help="default: reports")
    commands.add_parser("info", help="show versions, kernels and extras")
    return parser


def _train(overrides: Sequence[str], options: argparse.Namespace) -> int | None:
    if options.multirun and options.print_config:
        raise InputError("--print-config shows one run. For a sweep, use --dry-run.")
    if options.dry_run and not options.multirun:
        raise InputError("--dry-run lists a sweep. Add -m, or use --print-config.")
    if options.multirun and options.repeat:
        raise InputError("--repeat trains one run again. Leave out -m.")
    if options.multirun:
        from equidyn.sweep import sweep

        return sweep(overrides, options.config_dir, options.dry_run)
    if options.repeat:
        _commands.repeat(options.repeat.expanduser(), overrides, options.config_dir, options.print_config)
    else:
        _commands.train(overrides, options.config_dir, options.print_config)
    return None
