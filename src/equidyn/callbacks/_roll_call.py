"""Finding out whether every rank has a callback, without waiting for one that has not."""

from typing import Any

from torch import distributed as dist

from equidyn.objective import world_size


class RollCall:
    """A count in the process group's store. A barrier must lie between `answer` and `is_complete`."""

    def __init__(self) -> None:
        self._key: str | None = None

    def answer(self, name: str) -> None:
        if self._key is None and world_size() > 1:
            self._key = f"equidyn/{name}"
            self._add(1)

    def is_complete(self) -> bool:
        return self._key is not None and self._add(0) == world_size()

    def leave(self) -> None:
        if self._key is not None and world_size() > 1:
            self._add(-1)
        self._key = None

    def _add(self, amount: int) -> int:
        group: Any = dist.group.WORLD
        return group.get_group_store().add(self._key, amount)
