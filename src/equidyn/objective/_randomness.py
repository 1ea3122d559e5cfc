"""Borrowing the random generators that training uses, and handing them back as they were."""

import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import ModuleType
from typing import Any

import torch

from equidyn.seeds import salted

_MOST_ITEMS = 256  # of one container: a longer one holds data, not transforms


class Generators:
    """Python's, NumPy's and torch's global generators, and those that `owners` hold.

    `depth` is how many attributes or items deep to look in an owner.
    """

    def __init__(self, owners: Iterable[object], depth: int) -> None:
        self._all: list[Any] = [torch.default_generator, random]
        kinds: tuple[type, ...] = (torch.Generator, random.Random)
        self._gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._all += self._gpus
        if numpy := sys.modules.get("numpy"):  # if it was never imported, nobody draws from it
            self._all.append(numpy.random)
            kinds += (numpy.random.Generator, numpy.random.RandomState)
        level, seen = list(owners), {id(generator) for generator in self._all}
        for _ in range(depth):
            parts = {id(part): part for owner in level for part in _parts(owner) if id(part) not in seen}
            seen |= parts.keys()
            level = list(parts.values())
            self._all += [p for p in level if isinstance(p, kinds) and not isinstance(p, random.SystemRandom)]

    def seed(self, seed: int) -> None:
        for i, generator in enumerate(self._all):
            # All GPUs get the first one's seed, so that a batch has the same dropout masks on every rank.
            own_seed = salted(seed, f"generator {2 if 2 <= i < 2 + len(self._gpus) else i}")
            if isinstance(generator, torch.Generator):
                generator.manual_seed(own_seed)
            elif _is_numpy_generator(generator):
                generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
            else:
                generator.seed(own_seed)

    def states(self) -> list[Any]:
        """Values that are equal for as long as nothing is drawn."""
        return [_state(generator) for generator in self._all]

    def restore(self, states: list[Any]) -> None:
        for generator, state in zip(self._all, states, strict=True):
            if isinstance(generator, torch.Generator):
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            elif _is_numpy_generator(generator):
                generator.bit_generator.state = pickle.loads(state)
            elif hasattr(generator, "set_state"):
                generator.set_state(pickle.loads(state))
            else:
                generator.setstate(state)


@contextmanager
def forked_randomness(owners: Iterable[object] = (), depth: int = 6) -> Iterator[Generators]:
    """A block after which the generators are as they were before it."""
    generators = Generators(owners, depth)
    states = generators.states()
    try:
        yield generators
    finally:
        generators.restore(states)


def _is_numpy_generator(generator: object) -> bool:
    return hasattr(generator, "bit_generator") and not isinstance(generator, ModuleType)


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return bytes(generator.get_state().tolist())
    if _is_numpy_generator(generator):
        return pickle.dumps(generator.bit_generator.state)  # it may hold arrays, which == cannot compare
    if hasattr(generator, "get_state"):
        return pickle.dumps(generator.get_state(legacy=False))
    return generator.getstate()


def _parts(owner: object) -> Iterable[object]:
    if isinstance(owner, list | tuple | dict):
        return islice(owner.values() if isinstance(owner, dict) else owner, _MOST_ITEMS)
    if isinstance(owner, type | ModuleType | torch.Tensor):
        return ()
    attributes = getattr(owner, "__dict__", None)
    return list(attributes.values()) if isinstance(attributes, dict) else ()
