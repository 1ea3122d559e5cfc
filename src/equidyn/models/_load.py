"""A trained network, from its checkpoint alone."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.config.targets import check_trusted
from equidyn.errors import InputError, check_choice
from equidyn.files import check_archive
from equidyn.models._build import build_network
from equidyn.models._convolution import forked_rng
from equidyn.models._networks import Network
from equidyn.runs import check_format

# Unlike `Module.to`, these leave complex tensors complex.
_CONVERSIONS: dict[torch.dtype, Callable[[nn.Module], nn.Module]] = {
    torch.float64: nn.Module.double,
    torch.float32: nn.Module.float,
    torch.float16: nn.Module.half,
    torch.bfloat16: nn.Module.bfloat16,
}


def load_model(run_dir: str | PathLike[str], checkpoint: str = "last", *, trust: bool = False) -> Network:
    """Load the trained network of a run, on the CPU and in eval mode.

    Args:
        run_dir: A run folder, or a checkpoint file.
        checkpoint: `"last"`, `"best"` (lowest validation loss) or a scheduled one such as `"step_500"`.
        trust: Allow a module or a layer class from outside equidyn. Importing it runs its code.

    Returns:
        The network, with every tensor in the dtype that it was saved in. It takes and returns tensors in the
        data's own units.

    Raises:
        InputError: The checkpoint is missing or damaged, or it needs `trust`.
    """
    path = Path(run_dir).expanduser()
    if not path.is_file():
        saved = sorted(file.stem for file in path.glob("checkpoints/*.ckpt"))
        if not saved:
            raise InputError(f"{path} has no checkpoints. Pass the folder of one run, or a .ckpt file.")
        check_choice("checkpoint", checkpoint, saved)
        path = path / "checkpoints" / f"{checkpoint}.ckpt"
    return restore_network(read_checkpoint(path), path, trust)


def restore_network(content: Mapping[str, Any], path: Path, trust: bool) -> Network:
    """Rebuild a checkpoint's network in eval mode, without advancing torch's generators.

    Args:
        content: What `read_checkpoint` returned.
        path: The checkpoint's file, to name in messages.
        trust: As in `load_model`.
    """
    config = content["config"]
    check_trusted({"model": config["model"]}, path, trust, fix="pass trust=True")
    with forked_rng():
        network = build_network(config["model"], config["task"])
    state = {key.removeprefix("network."): value for key, value in content["state_dict"].items()}
    if state["scale"].dtype != network.get_buffer("scale").dtype:
        _CONVERSIONS[state["scale"].dtype](network)
    network.train()
    if network.state_dict().keys() != state.keys():
        network.eval()  # in which escnn's layers have more entries: their cached filters
    for name, tensor in network.state_dict(keep_vars=True).items():
        if isinstance(stored := state.get(name), Tensor) and stored.dtype != tensor.dtype:
            tensor.data = tensor.data.to(stored.dtype)  # loading would cast the stored values
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(
            f"The weights in {path} do not fit the model that its config describes. "
            f"If the model's code has changed since, restore it.\n{error}"
        ) from None
    return network.train().eval()  # so that those filters are of the loaded weights


def read_checkpoint(path: Path, lazy: bool = False) -> Any:
    """Read a checkpoint's dict of plain data and CPU tensors. No code in the file is run.

    Args:
        path: A `.ckpt` file that equidyn wrote.
        lazy: Memory-map the tensors, so that only those that are used are read.
    """
    try:
        check_archive(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=lazy)
    except Exception as error:  # torch has no one type for a file that it cannot read
        raise InputError(
            f"{path} is damaged, or is not a checkpoint ({type(error).__name__}). Use another of the run's."
        ) from None
    check_format(content.get("format") if isinstance(content, dict) else None, path)
    return content
