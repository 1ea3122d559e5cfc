"""Where metrics go: always the run folder, and on request a mirror."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from equidyn.errors import InputError, check_choice, check_number
from equidyn.runs import RunFolder
from equidyn.training._mirror import Mirror
from equidyn.training._tensorboard import TensorBoardMirror
from equidyn.training._wandb import WandbMirror

_MIRRORS: dict[str, type[Mirror]] = {"wandb": WandbMirror, "tensorboard": TensorBoardMirror}
_ADDED_SETTINGS = {"figures": True, "checkpoints": True, "timeout": 60}  # stored configs may lack them


class FolderLogger(Logger):
    """Appends to a run folder's metrics.jsonl."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The folder has its config already."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = dict(metrics)
        epoch = int(values.pop("epoch"))
        self.folder.append(step or 0, epoch, values)


def check_logger(settings: Mapping[str, Any]) -> None:
    check_choice("logger", settings["name"], ("none", *_MIRRORS))
    if settings["name"] == "tensorboard" and find_spec("tensorboard") is None:
        raise InputError("logger=tensorboard needs TensorBoard. Run: pip install tensorboard")
    if settings["name"] == "wandb":
        check_number("logger.timeout", (_ADDED_SETTINGS | dict(settings))["timeout"])
        if set(project := str(settings["project"])) & set("/\\#?%:") or len(project) > 128:
            raise InputError(
                f"W&B refuses logger.project={project}. Use at most 128 characters, and none of /\\#?%:. "
                "A team goes in logger.entity."
            )


def mirror_logger(settings: Mapping[str, Any], run_dir: Path) -> Mirror | None:
    """The logger that the config asks for. It writes nothing until it is given the config."""
    check_logger(settings)
    kind = _MIRRORS.get(settings["name"])
    return None if kind is None else kind(_ADDED_SETTINGS | dict(settings), run_dir)


def close_mirror(logger: Mirror | None, succeeded: bool) -> None:
    """Call it once meta.json has the run's final status."""
    if logger is not None:
        logger.close(succeeded)
