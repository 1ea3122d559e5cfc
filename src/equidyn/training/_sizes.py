"""Refusing a run that cannot fit in memory, before allocating it.

Every estimate here is a lower bound, so a run that passes may still run out.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from equidyn.data._memory import check_fits
from equidyn.training._task import Task

_PROCESS_BYTES = 200 * 2**20  # Python with torch and Lightning
_LAYER_BYTES = 5000  # a convolution's and an activation's Python objects
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.eye)
_SMALLER_MODEL = "Lower model.width, model.depth, model.kernel_size or model.parameters."


def check_sizes(config: Mapping[str, Any]) -> None:
    """From the config alone. Values that are no sizes at all are left to whatever builds from them."""
    if isinstance(devices := config["trainer"]["devices"], int):
        size = min(devices, 10**30) * _PROCESS_BYTES
        check_fits(size, f"trainer.devices={devices}", "Each device has a process. Use fewer.")
    for key in ("frames", "classes"):  # each has a field, and at least one filter with its gradient
        if isinstance(count := config["task"].get(key), int):
            check_fits(64 * min(count, 10**30), f"task.{key}={count}", "Lower it.")
    model = config["model"]
    names = ("width", "depth", "kernel_size") if model.get("parameters") is None else ("parameters", "depth")
    sizes = {name: model.get(name) for name in names}
    if model.get("_target_") or not all(isinstance(size, int) and size > 0 for size in sizes.values()):
        return
    sizes = {name: min(size, 10**30) for name, size in sizes.items()}
    if (weights := sizes.get("parameters")) is None:
        taps = sizes["kernel_size"] ** (3 if config["task"].get("dimensions") == 3 else 2)
        weights = ((sizes["depth"] - 2) * sizes["width"] + 2) * sizes["width"] * taps
    # At equal width a network has fewer parameters than the plain one, but filters of that size.
    copies = _copies(config) if model["match"] == "parameters" or "parameters" in sizes else 1
    what = "A network of " + ", ".join(f"model.{name}={model[name]}" for name in names)
    check_fits(4 * copies * weights + _LAYER_BYTES * sizes["depth"], what, _SMALLER_MODEL)


class BoundedTensors(TorchFunctionMode):
    """Refuses any one tensor beyond memory. This serves where only the model's code knows the sizes."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _FACTORIES and args:
            shape = args[0] if isinstance(args[0], Sequence) else args
            if func is torch.eye:
                shape = (shape[0], shape[-1])
            if all(isinstance(size, int) for size in shape) and math.prod(shape) > 2**26:
                what = f"The model's tensor of shape {tuple(shape)}, with a gradient or a copy,"
                check_fits(8 * math.prod(shape), what, "Make the model smaller.")
        return func(*args, **(kwargs or {}))


def check_weights(task: Task, trainer: Trainer) -> int:
    """Returns the bytes of the weights, their gradients and the optimiser's state."""
    copies, count = _copies(task.config), sum(p.numel() for p in task.parameters())
    size = sum(p.nbytes * (copies if p.requires_grad else 1) for p in task.parameters())
    _check_device(size, trainer, f"Training a network of {count:,} parameters", _SMALLER_MODEL)
    return size


def check_step(task: Task, examples: Any, trainer: Trainer) -> None:
    """From what autograd keeps of one example and of two. None of it is held, and nothing is changed."""
    batch_size = min(task.config["batch_size"], math.ceil(len(examples) / trainer.world_size))
    with torch.random.fork_rng(devices=[]):
        task.eval()
        one, two = (_kept_bytes(task, default_collate([examples[0]] * count)) for count in (1, 2))
        task.train()
    halved = str(trainer.precision).startswith(("16", "bf16"))
    size = check_weights(task, trainer) + batch_size * max(two - one, 0) // (2 if halved else 1)
    fix = "Lower batch_size (trainer.accumulate_grad_batches makes up for it), or make the model smaller."
    _check_device(size, trainer, f"A training step on {batch_size:,} examples", fix)


def _copies(config: Mapping[str, Any]) -> int:
    """Of each weight: itself, its gradient, and Adam's two moments."""
    return 2 if config["optimizer"].get("name") == "sgd" else 4


def _kept_bytes(task: Task, batch: Sequence[Tensor]) -> int:
    sizes: dict[StorageWeakRef, int] = {}

    def note(tensor: Tensor) -> None:
        if tensor.layout == torch.strided:
            sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    def refuse(_: None) -> Tensor:
        raise _NeedsGraph

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, refuse):
            task.training_scores(batch)
    except _NeedsGraph:
        return 0
    return sum(sizes.values())


class _NeedsGraph(Exception):
    """The model differentiates within its forward pass, so it cannot be sized like this."""


def _check_device(size: int, trainer: Trainer, what: str, fix: str) -> None:
    if (device := trainer.strategy.root_device).type != "cuda":
        processes = trainer.num_devices
        check_fits(size * processes, what + f" in each of {processes} processes" * (processes > 1), fix)
    else:
        check_fits(size, what, fix, torch.cuda.get_device_properties(device).total_memory)
