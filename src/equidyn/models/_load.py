"""A trained network, from its checkpoint alone."""

import re
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from equidyn.errors import InputError, check_choice
from equidyn.models._build import build_network
from equidyn.models._networks import Network
from equidyn.runs import check_format


def load_model(run_dir: str | PathLike[str], checkpoint: str = "last", *, trust: bool = False) -> Network:
    """The network of a run, on the CPU and in eval mode. It takes and gives tensors in the data's own units.

    Args:
        run_dir: A run folder, or a checkpoint file.
        checkpoint: `"last"`, `"best"` (lowest validation loss) or a scheduled one such as `"step_500"`.
        trust: Allow a layer class from outside equidyn. Importing it runs its code.
    """
    path = Path(run_dir).expanduser()
    if not path.is_file():
        saved = sorted(file.stem for file in path.glob("checkpoints/*.ckpt"))
        if not saved:
            raise InputError(f"{path} has no checkpoints. Pass the folder of one run, or a .ckpt file.")
        check_choice("checkpoint", checkpoint, saved)
        path = path / "checkpoints" / f"{checkpoint}.ckpt"
    content = read_checkpoint(path)
    config = content["config"]
    target = config["model"]["layer"]["_target_"]
    if not trust and not re.fullmatch(r"equidyn\.models\.[A-Z]\w*", target):
        raise InputError(f"{path} asks to import {target}. If you trust the file, pass trust=True.")
    with torch.random.fork_rng(devices=[]):
        network = build_network(config["model"], config["task"])
    state = {key.removeprefix("network."): value for key, value in content["state_dict"].items()}
    network.to(state["scale"].dtype).load_state_dict(state)
    return network.eval()


def read_checkpoint(path: Path) -> Any:
    """Its content, which is plain data and tensors. Reading it runs no code."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch has no one type for a file that it cannot read
        raise InputError(
            f"{path} is damaged, or is not a checkpoint ({type(error).__name__}). Use another of the run's."
        ) from None
    check_format(content.get("format") if isinstance(content, dict) else None, path)
    return content
