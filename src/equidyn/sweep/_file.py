"""Reading a sweep file, and the files that it names."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from equidyn.config.compose import typed_path
from equidyn.config.yaml_files import leaves, read_yaml
from equidyn.errors import InputError
from equidyn.limits import MOST_FILES, Budget, check_depth

_FILE_KEY = re.compile(r"(config_dir|when|grids)\b")


@dataclass(frozen=True)
class SweepFile:
    """Its own grids by dotted key, and the files that it `includes`."""

    file: Path | None
    grids: list[dict[str, Any]]
    when: object
    includes: list["SweepFile"]
    config_dirs: list[Path]
    launcher: dict[str, str]
    folder: Path | None

    def parts(self) -> Iterator["SweepFile"]:
        yield self
        for included in self.includes:
            yield from included.parts()


def read_file(file: Path) -> SweepFile:
    return _read_file(file, (), [], Budget(f"{file}, with the files that it names,"))


def _read_file(file: Path, within: tuple[Path, ...], read: list[Path], budget: Budget) -> SweepFile:
    """`within` are the files that lead to this one. `read` and `budget` count all of the sweep's."""
    if file.resolve() in within:
        raise InputError(f"{file} includes itself. Take it out of `grids`.")
    check_depth(len(within), f"Through `grids`, {file}")
    read.append(file)
    if len(read) > MOST_FILES:
        raise InputError(f"{read[0]} names over {MOST_FILES:,} files, through `grids`. Name fewer.")
    content = read_yaml(file)[1]
    budget.add_content(content)
    beside, when = content.pop("config_dir", None), content.pop("when", None) or {}
    entries = content.pop("grids", [{}])
    if not (isinstance(entries, list) and entries and all(isinstance(e, str | dict) for e in entries)):
        raise InputError(
            f"In {file}, `grids` needs a list of entries such as `{{model: cnn}}` or `other.yaml`."
        )
    common = leaves(content, file)
    launcher, folder = take_launcher(common), take_folder(common)
    own = [leaves(entry, file) for entry in entries if isinstance(entry, dict)]
    for keys in own:
        if take_launcher(keys) or take_folder(keys) or any(_FILE_KEY.match(key) for key in keys):
            raise InputError(
                f"In {file}, an entry of `grids` sets the launcher, the folder, `config_dir`, `when` or "
                "`grids`. Put these at the top of the file."
            )
    if not own and (common or when):
        raise InputError(
            f"In {file}, {next(iter(common), '`when`')} would change nothing, since the files in `grids` "
            "keep their own keys. Set it there, or on the command line."
        )
    named = [file.parent / Path(entry).expanduser() for entry in entries if isinstance(entry, str)]
    includes = [_read_file(other, (*within, file.resolve()), read, budget) for other in named]
    config_dirs = [] if beside is None else [file.parent / Path(str(beside)).expanduser()]
    return SweepFile(file, [common | keys for keys in own], when, includes, config_dirs, launcher, folder)


def take_launcher(values: dict[str, Any]) -> dict[str, str]:
    keys = [key for key in values if key.startswith(("hydra.", "hydra/")) and key != "hydra.sweep.dir"]
    return {key: as_typed(values.pop(key)) for key in keys}


def take_folder(values: dict[str, Any]) -> Path | None:
    named = [values.pop(key) for key in ("run_dir", "hydra.sweep.dir") if key in values]
    if len(named) > 1 or any(isinstance(value, list) for value in named):
        raise InputError("A sweep has one folder, which holds its runs. Give one run_dir.")
    path = typed_path("run_dir", as_typed(named[0])) if named else None
    return Path(path) if path else None


def as_typed(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{json.dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float):
        return repr(value)  # JSON has other words for inf and nan
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
