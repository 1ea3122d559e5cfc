"""Refusing work that cannot fit in memory."""

from pathlib import Path
from typing import Any

import psutil
import torch

from equidyn.errors import InputError


def check_fits(size: float, what: str, fix: str, gpu_bytes: int | None = None) -> None:
    """Refuse `what` if its `size`, in bytes, is more than this process, or its GPU, could ever have."""
    if size > (limit := gpu_bytes or memory_limit()):
        raise InputError(
            f"{what} needs about {size / 2**30:,.1f} GiB of memory, "
            f"and {'the GPU has' if gpu_bytes else 'there are'} {limit / 2**30:,.1f} GiB. {fix}"
        )


def device_memory(device: torch.device) -> int | None:
    """All of an accelerator's memory, in use or not. None for the CPU, and where the backend does not say."""
    if device.type == "cpu":
        return None
    backend: Any = torch.get_device_module(device)
    if hasattr(backend, "get_device_properties"):  # CUDA, ROCm and XPU. Unlike the last, it makes no context
        return backend.get_device_properties(device).total_memory
    if hasattr(backend, "recommended_max_memory"):  # MPS
        return backend.recommended_max_memory()
    try:
        return torch.accelerator.get_memory_info(device)[1] or None
    except RuntimeError:
        return None


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or less where a control group (a SLURM job, a container) sets a limit."""
    limits, groups = [psutil.virtual_memory().total], root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, name = line.split(":", 2)
        for group in (Path(name), *Path(name).parents):
            for file in ("memory.max", "memory.limit_in_bytes"):  # versions 2 and 1
                path = root / "sys/fs/cgroup" / controllers / group.relative_to("/") / file
                if path.exists() and (text := path.read_text().strip()).isdigit():
                    limits.append(int(text))
    return min(limits)
