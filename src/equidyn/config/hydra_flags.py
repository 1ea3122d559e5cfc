"""Hydra's command-line flags: `--cfg job` prints the config, and each of the others gets an answer."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from equidyn.config.yaml_files import entries
from equidyn.errors import InputError, nearest

_ANSWERS = {
    ("--config-name", "-cn"): "Put the file in DIR/experiment/, and type --config-dir DIR experiment=<name>",
    ("--config-path", "-cp"): "Type --config-dir DIR, whose files join equidyn's",
    ("--info", "-i"): "--help lists the config groups, --cfg job the keys, and `equidyn info` the versions",
    ("--hydra-help",): "Type --help",
    ("--version",): "`equidyn info` prints the versions",
    ("--shell-completion", "-sc"): "--help lists the config groups, and --cfg job the keys",
    ("--experimental-rerun",): "Type `equidyn train --repeat <run folder>`",
}


class _Answer(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        raise InputError(f"equidyn does not have Hydra's {option_string}. {self.const}.")


def add_hydra_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `ConfigView.of` reads, and those that are answered."""
    parser.add_argument("--cfg", "-c", metavar="job", help="show the config, and stop")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in each ${...}")
    parser.add_argument("--package", "-p", metavar="KEY", help="with --cfg: show only this section or key")
    parser.add_argument("--run", "-r", action="store_true", help=argparse.SUPPRESS)  # what happens anyway
    for flags, answer in _ANSWERS.items():
        parser.add_argument(*flags, action=_Answer, const=answer, nargs="?", help=argparse.SUPPRESS)


@dataclass(frozen=True)
class ConfigView:
    """How a config is to be printed: whether `${...}` is `resolved`, and the dotted key of the part."""

    resolved: bool = True
    package: str | None = None

    @classmethod
    def of(cls, options: argparse.Namespace) -> "ConfigView | None":
        """What the flags ask for, or None if they ask for no config."""
        is_resolved = getattr(options, "print_config", False)
        if options.cfg in ("hydra", "all"):
            raise InputError(
                f"--cfg {options.cfg} has nothing of Hydra's to show: equidyn makes the folders and launches "
                "the jobs itself. Type --cfg job. For a sweep's runs, type -m --dry-run."
            )
        if options.cfg not in (None, "job"):
            raise InputError(f"--cfg is followed by {options.cfg!r}. Type --cfg job.")
        if options.cfg or is_resolved:
            return cls(is_resolved or options.resolve, options.package)
        if options.resolve or options.package:
            raise InputError("--resolve and --package say how a config is shown. Add --cfg job.")
        return None

    def text(self, config: Mapping[str, Any]) -> str:
        """YAML. As in Hydra, a section is headed by its package."""
        part, header = config, ""
        if self.package not in (None, "_global_"):
            known = dict(entries(config))
            if self.package not in known:
                raise InputError(
                    f"The config has no {self.package!r}.{nearest(self.package, known)} "
                    "Leave out --package to see all of it."
                )
            part = known[self.package]
            header = f"# @package {self.package}\n" if isinstance(part, Mapping) else ""
        return header + yaml.safe_dump(part, sort_keys=False, allow_unicode=True).removesuffix("...\n")
