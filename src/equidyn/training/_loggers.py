"""Where metrics go: always the run folder, and on request a mirror."""

import netrc
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from equidyn.errors import InputError, check_choice
from equidyn.runs import RunFolder


class FolderLogger(Logger):
    """Appends to a run folder's metrics.jsonl."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder
        self._step = self._epoch = 0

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
        # Lightning counts the next epoch as begun once training ends; a step keeps the one it was taken in.
        if step is not None and step != self._step:
            self._step, self._epoch = step, epoch
        self.folder.append(self._step, self._epoch, values)


def mirror_logger(settings: Mapping[str, Any], run_dir: Path) -> Logger | None:
    """The logger that the config asks for. It writes nothing until it is first used."""
    check_choice("logger", settings["name"], ("none", "wandb", "tensorboard"))
    if settings["name"] == "tensorboard":
        try:
            return TensorBoardLogger(run_dir, name="tensorboard", version="", default_hp_metric=False)
        except ModuleNotFoundError:
            raise InputError("logger=tensorboard needs TensorBoard. Run: pip install tensorboard") from None
    if settings["name"] == "wandb":
        offline = settings["offline"] or os.environ.get("WANDB_MODE") == "offline"
        if not (offline or "WANDB_MODE" in os.environ or _has_wandb_key()):
            print(
                "No W&B key was found, so W&B logs offline. Upload later with `wandb sync`.", file=sys.stderr
            )
            offline = True
        return WandbLogger(
            name=run_dir.name,
            save_dir=run_dir,
            project=settings["project"],
            entity=settings["entity"],
            group=settings["group"],
            offline=offline,
        )
    return None


def close_mirror(logger: Logger | None, succeeded: bool) -> None:
    """Lightning leaves a W&B run open, and the next run in the process would land in it."""
    if isinstance(logger, WandbLogger):
        import wandb

        if wandb.run is not None:
            wandb.finish(exit_code=0 if succeeded else 1)


def _has_wandb_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return netrc.netrc(os.environ.get("NETRC")).authenticators(host) is not None
    except (OSError, netrc.NetrcParseError):
        return False
