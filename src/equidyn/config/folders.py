"""Where config files lie. `equidyn --help` reads this, so it imports nothing heavy."""

import os
from collections.abc import Sequence
from pathlib import Path

from equidyn.errors import InputError

OWN_FOLDERS = "EQUIDYN_CONFIG_DIR"


def config_dir() -> Path:
    """Inside the installed package, or else at the top of the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"


def groups() -> list[str]:
    return sorted(path.name for path in config_dir().iterdir() if path.is_dir())


def search_path(own: Sequence[Path] = ()) -> list[Path]:
    """The folders that were typed, those in the environment, then equidyn's. The first file found wins."""
    named = [*own, *map(Path, filter(None, os.environ.get(OWN_FOLDERS, "").split(os.pathsep)))]
    folders = [folder.expanduser().resolve() for folder in named]
    for name, folder in zip(named, folders, strict=True):
        if not any((folder / group).is_dir() for group in groups()):
            raise InputError(
                f"The config folder {name} (from {'--config-dir' if name in own else OWN_FOLDERS}) "
                f"{'has none' if folder.is_dir() else 'does not exist. It needs one'} of the subfolders "
                f"{', '.join(groups())}. Put an experiment in {name / 'experiment' / 'NAME.yaml'}."
            )
    return list(dict.fromkeys([*folders, config_dir()]))


def find_file(folders: Sequence[Path], name: str) -> Path | None:
    """The file of a config such as `model/cnn`."""
    stem = name.removesuffix(".yaml").removesuffix(".yml")
    files = (folder / f"{stem}{suffix}" for folder in folders for suffix in (".yaml", ".yml"))
    return next(filter(Path.is_file, files), None)


def choices(folders: Sequence[Path] | None = None) -> dict[str, list[str]]:
    """The options of each config group."""
    folders = search_path() if folders is None else folders

    def options(group: str) -> set[str]:
        files = (file for folder in folders for file in (folder / group).glob("[!.]*"))
        return {file.stem for file in files if file.suffix in (".yaml", ".yml")}

    return {group: sorted(options(group)) for group in groups()}
