"""Whether two runs ended alike, to the bit."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from gpu_proof.findings import Check
from gpu_proof.runs import metrics


def last_checkpoint(run: Path) -> dict[str, Any]:
    return torch.load(run / "checkpoints/last.ckpt", map_location="cpu", weights_only=True)


def _leaves(value: object, name: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{name}/{key}")
    elif isinstance(value, torch.Tensor):
        yield (
            name,
            (value.dtype, value.shape, value.contiguous().flatten().view(torch.uint8).numpy().tobytes()),
        )
    else:
        yield name, repr(value)


def _ending(run: Path, prefixes: tuple[str, ...]) -> dict[str, object]:
    checkpoint = last_checkpoint(run)
    parts = {"weights": checkpoint["state_dict"], "optimiser": checkpoint["optimizer_states"]}
    parts["metrics"] = {
        f"{name} at step {step}": value
        for step, values in metrics(run).items()
        for name, value in values.items()
        if name.startswith(prefixes)
    }
    return dict(_leaves(parts, ""))


def check_same_bits(claim: str, run: Path, other: Path, prefixes: tuple[str, ...] = ("",)) -> Check:
    """Compares the last weights, buffers and optimiser state, and the metrics whose names start so."""
    ours, theirs = _ending(run, prefixes), _ending(other, prefixes)
    names = list(ours | theirs)
    different = [name for name in names if ours.get(name) != theirs.get(name)]
    return Check(
        claim, not different, ", ".join([f"{len(different)} of {len(names)} differ", *different[:3]])
    )
