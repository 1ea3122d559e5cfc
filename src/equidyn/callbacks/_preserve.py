"""Running a user's data set, sampler or batch hook, and then putting its state back."""

import copy
import io
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import chain, islice
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from equidyn.errors import InputError
from equidyn.objective import forked_randomness

_MOST_OBJECTS = 100_000
_MOST_ITEMS = 256  # of one container: a longer one holds examples, unless it holds `_PARTS`
_MOST_BYTES = 2**26  # of copied arrays, besides the buffers of modules
_PARTS = (Dataset, Sampler, nn.Module, LightningDataModule)
_CONTAINERS = (dict, list, set, deque)
_ATOMS = (str, bytes, int, float, type(None), ModuleType)


class UndrawableError(InputError):
    """Drawing from this loader would change what training gets from it, or it has no keys to draw."""


@contextmanager
def preserved(owners: Iterable[object], *, contents: bool = True) -> Iterator[Any]:
    """A block after which `owners`, and the objects that they hold, are as they were before it.

    That covers attributes, those of their classes, the variables that their code names, random generators
    and the positions of files. With `contents` it covers what is in containers and arrays too. A handle that
    is opened in the block is therefore dropped. The block gets the generators, as from `forked_randomness`.

    Objects of installed libraries are not entered, unless they are data sets, samplers or callables: their
    attributes may mirror state that Python cannot see.
    """
    owners = list(owners)
    found = _Reachable(owners)
    with ExitStack() as stack:
        generators = stack.enter_context(forked_randomness([[leaf] for leaf in found.leaves], depth=1))
        for leaf in found.leaves:
            if isinstance(leaf, io.IOBase):
                with suppress(OSError, ValueError):  # it is closed, or a pipe
                    stack.callback(_seek, leaf, leaf.tell())
        if contents:
            for memo in found.memos:
                stack.callback(memo.cache_clear)
            for array in _affordable(found):
                stack.callback(
                    _refill, array, array.detach().clone() if isinstance(array, Tensor) else array.copy()
                )
        undo = [_rebinder(place) for place in found.places if contents or place.holds_attributes]
        lent = [
            (place, key, value, _stand_in(value))
            for place in found.places
            for key, value in place.entries()
            if _is_opaque_iterator(value)
        ]
        for place, key, _, stand_in in lent:
            place.put(key, stand_in)
        try:
            yield generators
        finally:
            # A reader that traded one open file for another has closed the first, so it cannot go back.
            if not found.handles() or found.handles() <= _Reachable(owners).handles():
                for step in undo:
                    step()
            for place, key, value, stand_in in lent:
                if any(held is stand_in for _, held in place.entries()):
                    place.put(key, value)


class _Place:
    """A container, through which its entries can be read and replaced."""

    holds_attributes = False

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def entries(self) -> list[tuple[Any, Any]]:
        pairs = self.holder.items() if isinstance(self.holder, dict) else enumerate(self.holder)
        head = list(islice(pairs, _MOST_ITEMS))
        if len(head) == _MOST_ITEMS and isinstance(head[0][1], _PARTS):
            return list(self.holder.items() if isinstance(self.holder, dict) else enumerate(self.holder))
        return head

    def put(self, key: Any, value: Any) -> None:
        if not isinstance(self.holder, set):
            self.holder[key] = value


class _Variables(_Place):
    """Named variables: an object's or a class's attributes, a function's globals, or a closure's cell."""

    holds_attributes = True

    def __init__(self, read: Callable[[], Any], put: Callable[..., Any], drop: Callable[..., Any]) -> None:
        self._read, self._put, self.drop = read, put, drop

    def entries(self) -> list[tuple[Any, Any]]:
        return list(self._read().items())

    def put(self, key: Any, value: Any) -> None:
        self._put(key, value)


class _Reachable:
    """The `places` that can be reached from `owners`, and the `leaves` in them, which are not entered."""

    def __init__(self, owners: list[object]) -> None:
        self.places: list[_Place] = []
        self.leaves: list[Any] = []
        self.buffers: set[int] = set()
        self.memos: list[Any] = []  # functions under `functools.cache` that have yet to store a result
        seen: dict[int, object] = {}
        queue = deque(owners)
        while queue and len(seen) < _MOST_OBJECTS:
            item = queue.popleft()
            if id(item) in seen or isinstance(item, _ATOMS):
                continue
            seen[id(item)] = item
            places = list(_places(item))
            self.places += places
            queue += (value for place in places for _, value in place.entries())
            queue += _fixed_parts(item)
            if isinstance(item, nn.Module):
                self.buffers |= {id(buffer) for buffer in item.buffers(recurse=False)}
            if isinstance(item, type(_is_installed)) and not item.cache_info().currsize:
                self.memos.append(item)
            if not places or hasattr(type(item), "seed"):  # a generator may be of the user's own class
                self.leaves.append(item)

    def handles(self) -> set[int]:
        closable = (leaf for leaf in self.leaves if hasattr(type(leaf), "close"))
        return {id(leaf) for leaf in closable if not _is_opaque_iterator(leaf)}


def _places(item: Any) -> Iterator[_Place]:
    if isinstance(item, _CONTAINERS):
        yield _Place(item)
    if isinstance(item, type):
        if not _is_installed(item.__module__):
            yield _Variables(partial(_class_attributes, item), partial(setattr, item), partial(delattr, item))
    elif isinstance(item, FunctionType):
        if not _is_installed(item.__module__):
            scope, names = item.__globals__, _names(item.__code__)
            yield _Variables(lambda: {n: scope[n] for n in names if n in scope}, scope.__setitem__, scope.pop)
        for cell in item.__closure__ or ():
            yield _attributes(cell, ["cell_contents"])
    elif _is_entered(item):
        if isinstance(own := getattr(item, "__dict__", None), dict):
            yield _Variables(own.copy, own.__setitem__, own.pop)
        kinds = [kind for kind in type(item).__mro__ if "__slots__" in vars(kind)]
        if slots := [n for kind in kinds for n, v in vars(kind).items() if type(v) is MemberDescriptorType]:
            yield _attributes(item, slots)


def _fixed_parts(item: Any) -> Iterable[object]:
    if isinstance(item, tuple):
        return item[:_MOST_ITEMS]
    if isinstance(item, MethodType):
        return item.__self__, item.__func__
    if isinstance(item, BuiltinMethodType):
        return [item.__self__]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if isinstance(item, FunctionType):
        return [item.__defaults__]
    return type(item).__mro__ if not isinstance(item, type) and _is_entered(item) else ()


def _attributes(holder: object, names: list[str]) -> _Variables:
    def read() -> dict[str, Any]:
        values = {}
        for name in names:
            with suppress(AttributeError, ValueError):  # it has no value yet
                values[name] = getattr(holder, name)
        return values

    return _Variables(read, partial(object.__setattr__, holder), partial(object.__delattr__, holder))


def _class_attributes(kind: type) -> dict[str, Any]:
    return {n: v for n, v in vars(kind).items() if not n.startswith("__") or callable(v)}


def _names(code: Any) -> list[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, type(code)))
    return [*code.co_names, *chain.from_iterable(inner)]


def _is_entered(item: object) -> bool:
    if isinstance(item, Tensor | io.IOBase | MethodType):
        return False
    return isinstance(item, (*_PARTS, SimpleNamespace)) or callable(item) or is_users(item)


def is_users(item: object) -> bool:
    """Whether the object's class is defined in the user's own code, not in an installed package."""
    return not _is_installed(type(item).__module__)


@cache
def _is_installed(module: str | None) -> bool:
    """Whether the module is Python's own, a library's or this package's, and so not the user's."""
    package = str(module).partition(".")[0]
    if package == "equidyn" or package in sys.stdlib_module_names:
        return True
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    folders = ("site-packages", "dist-packages", sysconfig.get_path("purelib"))
    return package != "__main__" and any(folder in path for folder in folders)


def _rebinder(place: _Place) -> Callable[[], None]:
    """A function that gives the place the entries that it has at present."""
    if isinstance(place, _Variables):
        variables = dict(place.entries())

        def rebind() -> None:
            current = dict(place.entries())
            for name in current.keys() - variables.keys():
                place.drop(name)
            for name, value in variables.items():
                if name not in current or current[name] is not value:
                    place.put(name, value)

        return rebind

    holder = place.holder

    def flat() -> list[Any]:
        return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)

    def refill() -> None:
        if len(now := flat()) != len(saved) or any(a is not b for a, b in zip(now, saved, strict=True)):
            holder.clear()
            if isinstance(holder, dict):
                for key, value in zip(saved, saved[len(saved) // 2 :], strict=False):
                    holder[key] = value
            else:
                (holder.update if isinstance(holder, set) else holder.extend)(saved)

    saved = flat()
    return refill


def _is_opaque_iterator(item: object) -> bool:
    return isinstance(item, Iterator) and not isinstance(item, io.IOBase) and not _is_entered(item)


def _stand_in(iterator: Any) -> Iterator[Any]:
    """What is advanced in place of an iterator, which cannot be wound back."""

    def refuse() -> None:
        raise UndrawableError(f"It reads from a running {type(iterator).__name__}, which cannot be rewound.")

    if type(iterator).__module__ in ("builtins", "itertools"):
        with suppress(Exception):
            return copy.deepcopy(iterator)
    return iter(refuse, object())


def _affordable(found: _Reachable) -> Iterator[Any]:
    """The arrays whose values are kept: every buffer, and of the others the smallest."""
    arrays = [
        leaf
        for leaf in found.leaves
        if (type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_meta)
        or (type(leaf) is np.ndarray and leaf.flags.writeable)
    ]
    total = 0
    for array in sorted(arrays, key=lambda array: array.nbytes):
        total += array.nbytes
        if total <= _MOST_BYTES or id(array) in found.buffers:
            yield array


def _refill(array: Any, saved: Any) -> None:
    if isinstance(array, np.ndarray):
        if array.tobytes() != saved.tobytes():
            array[...] = saved
    elif array.shape != saved.shape:
        array.data = saved
    elif not (array.eq(saved) | (array.ne(array) & saved.ne(saved))).all():
        array.data.copy_(saved)


def _seek(file: io.IOBase, position: int) -> None:
    if not file.closed and file.seekable() and not file.writable():
        file.seek(position)
