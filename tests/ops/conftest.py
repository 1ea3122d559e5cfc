import ctypes
import itertools
from functools import partial

import pytest
import torch

from equidyn.ops import _cuda, _dispatch, _library
from equidyn.ops._extension import extension, solve_on_cpu


@pytest.fixture(params=["cpu", "emulated", *["cuda"] * torch.cuda.is_available()])
def backend(request):
    """The emulated one is CUDA's on CPU tensors: its threads run on the host, in a new order each time."""
    return request.param


@pytest.fixture
def device(backend, monkeypatch):
    if backend == "cuda":
        if "cuda" not in _library.SOLVERS:
            pytest.skip("There is a GPU, but equidyn was built without nvcc.")
        return torch.device("cuda")
    if backend == "emulated":
        seeds = itertools.count()

        def launch(problem, chunk):
            # All ones: a NaN, or a huge index, for any thread that reads what none has written.
            scratch = torch.full([extension.scratch_to_emulate(problem, chunk)], 255, dtype=torch.uint8)
            extension.emulate(problem, chunk, scratch.data_ptr(), next(seeds))

        monkeypatch.setitem(_library.SOLVERS, "cpu", partial(_cuda.solve_with, launch))
    return torch.device("cpu")


@pytest.fixture(params=extension.instruction_sets())
def instruction_set(request, monkeypatch):
    index = extension.instruction_sets().index(request.param)
    monkeypatch.setitem(_library.SOLVERS, "cpu", partial(solve_on_cpu, instruction_set=index))


@pytest.fixture
def remove_kernels(monkeypatch):
    """From this call on, the CPU is a device without kernels, about which nobody has been warned."""

    def remove_kernels():
        monkeypatch.delitem(_library.SOLVERS, "cpu")
        monkeypatch.setattr(_dispatch, "_warned_devices", set())

    return remove_kernels


@pytest.fixture
def poisoned_memory():
    """With glibc, new memory holds NaN. A kernel that reads what it has not written then shows it."""
    mallopt, perturb = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None), -6
    mallopt(perturb, 256)  # malloc fills with the complement of the low byte
    yield
    mallopt(perturb, 0)


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny tensors gain nothing from threads. The tests of threading choose their own count."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)
