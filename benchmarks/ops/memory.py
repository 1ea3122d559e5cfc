"""Peak memory of one pass: its operands, its results and its scratch."""

import ctypes
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from workloads import Function, prepare

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's numbers for these options of mallopt


def recycle_pages() -> None:
    """Has glibc reuse freed arrays of any size. By default those over 32 MiB get fresh pages each time."""
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def peak_bytes(function: Function, tensors: Sequence[Tensor], which: str) -> int:
    """On the CPU this needs Linux and glibc, and it slows later allocations, so time everything first."""
    inputs, output = sum(tensor.nbytes for tensor in tensors), function(*tensors).nbytes
    operands = {"forward": inputs, "backward": inputs + output, "double backward": 2 * inputs + output}[which]
    call = prepare(function, tensors, which)
    if tensors[0].is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return operands + torch.cuda.max_memory_allocated() - before

    # The resident size counts our own scratch as well as torch's, once freed memory goes back at once.
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(_MMAP_MAX, 2**16)
    libc.mallopt(_MMAP_THRESHOLD, 2**16)
    libc.mallopt(_TRIM_THRESHOLD, 2**17)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    results = call()
    grown = _resident("VmHWM") - before
    del results
    return operands + grown
