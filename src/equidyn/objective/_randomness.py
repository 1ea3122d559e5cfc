"""Borrowing the random generators that training uses, and handing them back as they were."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def forked_randomness(owners: Iterable[object] = ()) -> Iterator[Callable[[int], None]]:
    """Restore every generator on leaving; yield a function that seeds them all.

    That is Python's, NumPy's and torch's global generators, and any `torch.Generator` that is an
    attribute of one of `owners` (modules, loaders, samplers).
    """
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    for owner in owners:
        generators += [g for g in getattr(owner, "__dict__", {}).values() if isinstance(g, torch.Generator)]
    numpy = sys.modules.get("numpy")  # if it was never imported, nobody draws from it
    torch_states = [generator.get_state() for generator in generators]
    python_state = random.getstate()
    numpy_state = numpy.random.get_state() if numpy else None

    def seed_all(seed: int) -> None:
        for i, generator in enumerate(generators):
            generator.manual_seed(seed + i * 1_000_003)
        random.seed(seed)
        if numpy:
            numpy.random.seed(seed % 2**32)

    try:
        yield seed_all
    finally:
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)
