"""Data sets in two stages, so that a sweep can check its settings before any job simulates or reads."""

from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec

from equidyn.data._splits import Splits

Settings = ParamSpec("Settings")
Load = Callable[[], Splits]

_PLANS: dict[Callable[..., Splits], Callable[..., Load]] = {}


def staged(plan: Callable[Settings, Load]) -> Callable[Settings, Splits]:
    """The data set of `plan`, which checks its arguments and returns the function that does the work."""

    @wraps(plan)
    def load(*arguments: Settings.args, **settings: Settings.kwargs) -> Splits:
        return plan(*arguments, **settings)()

    _PLANS[load] = plan
    return load


def check_settings(data: partial[Any], data_dir: Path) -> None:
    """Refuse what `data(data_dir)` would refuse before it makes or reads data. Users' functions pass."""
    if plan := _PLANS.get(data.func):
        plan(data_dir, **data.keywords)
