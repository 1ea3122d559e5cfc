"""Refusing a run that cannot fit in memory, before allocating it.

The estimates count tensors alone, so a run that passes may still run out.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning import Trainer
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from equidyn.errors import InputError
from equidyn.memory import check_fits, device_memory
from equidyn.ops import _library
from equidyn.training._measuring import total_loss
from equidyn.training._peak_memory import PassTracer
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


def check_weights(task: Task, trainer: Trainer) -> None:
    count = sum(p.numel() for p in task.parameters())
    _check_device(weight_bytes(task), trainer, f"Training a network of {count:,} parameters", _SMALLER_MODEL)


def weight_bytes(task: Task) -> int:
    """Of the weights, their gradients and the optimiser's state."""
    return sum(p.nbytes * (_copies(task.config) if p.requires_grad else 1) for p in task.parameters())


def training_tracer(task: Task, examples: Any, trainer: Trainer) -> PassTracer:
    dtype = torch.float64 if str(trainer.precision).startswith("64") else torch.float32
    with torch.random.fork_rng(devices=[]):
        pair = default_collate([examples[0], examples[0]])
    return PassTracer(task, pair, trainer.strategy.root_device, dtype)


def check_step(tracer: PassTracer, example_count: int, trainer: Trainer) -> None:
    """From the tensors of a forward and a backward pass, with the twins where the device has no kernels."""
    task = tracer.task
    batch_size = min(task.config["batch_size"], math.ceil(example_count / trainer.world_size))
    # A user's module is sized without dropout, which keeps torch from fusing attention on the CPU alone.
    mode = "eval" if task.config["model"].get("_target_") else "train"
    halved = str(trainer.precision).startswith(("16", "bf16"))
    size = tracer.usage("step", total_loss, batch_size, mode).peak // (2 if halved else 1)
    gradients = sum(p.nbytes for p in task.parameters() if p.requires_grad)  # which both terms count
    fix = "Lower batch_size (trainer.accumulate_grad_batches makes up for it), or make the model smaller."
    what = f"A training step on {batch_size:,} examples"
    try:
        _check_device(weight_bytes(task) + max(size - gradients, 0), trainer, what, fix)
    except InputError as error:
        raise InputError(f"{error}{twins_note(tracer)}") from None


def twins_note(tracer: PassTracer) -> str:
    """A sentence, after a space, if compiled kernels would save much of a pass's memory."""
    if tracer.device.type in _library.SOLVERS:
        return ""
    kernels = PassTracer(tracer.task, tracer.pair, torch.device("cpu"), tracer.dtype)
    here, compiled = (one.usage("gradient", total_loss, 1).peak for one in (tracer, kernels))
    if not compiled or here < 1.5 * compiled:
        return ""
    return (
        f" equidyn.ops has no kernels for {tracer.device.type}, and its plain torch twins make a pass take "
        f"{here / compiled:.0f} times the memory."
        + (" Reinstall equidyn with nvcc on the PATH to build them." if tracer.device.type == "cuda" else "")
    )


def _copies(config: Mapping[str, Any]) -> int:
    """Of each weight: itself, its gradient, and Adam's two moments."""
    return 2 if config["optimizer"].get("name") == "sgd" else 4


def _check_device(size: int, trainer: Trainer, what: str, fix: str) -> None:
    if (own := device_memory(trainer.strategy.root_device)) is None:
        processes = trainer.num_devices
        check_fits(size * processes, what + f" in each of {processes} processes" * (processes > 1), fix)
    else:
        check_fits(size, what, fix, own)
