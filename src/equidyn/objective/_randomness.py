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
_DEVICE_TYPES = ("cuda", "xpu", "mps", "mtia")


class Generators:
    """Python's, NumPy's and torch's global generators, the devices', and those that `owners` hold.

    `depth` is how many attributes or items deep to look in an owner.
    """

    def __init__(self, owners: Iterable[object], depth: int) -> None:
        self._all: list[Any] = [torch.default_generator, random]
        kinds: tuple[type, ...] = (torch.Generator, random.Random)
        self._devices = list(_devices_in_use())
        if numpy := sys.modules.get("numpy"):  # if it was never imported, nobody draws from it
            self._all.append(numpy.random)
            kinds += (numpy.random.Generator, numpy.random.RandomState)
        level, seen = list(owners), {id(generator) for generator in self._all}
        for device in self._devices:
            seen.update(map(id, getattr(torch.get_device_module(device), "default_generators", ())))
        for _ in range(depth):
            parts = {id(part): part for owner in level for part in _parts(owner) if id(part) not in seen}
            seen |= parts.keys()
            level = list(parts.values())
            self._all += [p for p in level if isinstance(p, kinds) and not isinstance(p, random.SystemRandom)]

    def seed(self, seed: int) -> None:
        # All GPUs get one seed, so that a batch has the same dropout masks on every rank.
        for module in {torch.get_device_module(device) for device in self._devices}:
            seed_all = getattr(module, "manual_seed_all", None) or module.manual_seed
            seed_all(salted(seed, "device generator"))
        # The devices are not in this list, so their number changes no other generator's seed.
        for i, generator in enumerate(self._all):
            own_seed = salted(seed, f"generator {i}")
            if isinstance(generator, torch.Generator):
                generator.manual_seed(own_seed)
            elif _is_numpy_generator(generator):
                generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
            else:
                generator.seed(own_seed)

    def states(self) -> list[Any]:
        """Values that are equal for as long as nothing is drawn."""
        return [_state(generator) for generator in [*self._all, *self._devices]]

    def restore(self, states: list[Any]) -> None:
        for generator, state in zip([*self._all, *self._devices], states, strict=True):
            if isinstance(generator, torch.device):
                torch.get_device_module(generator).set_rng_state(_as_tensor(state), generator)
            elif isinstance(generator, torch.Generator):
                generator.set_state(_as_tensor(state))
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


def _devices_in_use() -> Iterator[torch.device]:
    """A back end that has not started has drawn nothing, and asking for its state would start it."""
    for name in (*_DEVICE_TYPES, torch._C._get_privateuse1_backend_name()):
        if hasattr(torch, name) and hasattr(module := torch.get_device_module(name), "get_rng_state"):
            has_started = getattr(module, "is_initialized", module.is_available)
            if has_started():
                yield from (torch.device(name, index) for index in range(module.device_count()))


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _is_numpy_generator(generator: object) -> bool:
    return hasattr(generator, "bit_generator") and not isinstance(generator, ModuleType)


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.device):
        return bytes(torch.get_device_module(generator).get_rng_state(generator).tolist())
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
