"""The space of a search: Optuna's distributions from Hydra's grammar, and the config of each point."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from optuna import Trial
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from equidyn.config.compose import Composer, is_path, respelled
from equidyn.config.hydra_api import as_omegaconf, parse
from equidyn.config.identity import is_incidental
from equidyn.config.yaml_files import is_name
from equidyn.errors import InputError, first_line
from equidyn.sweep._grid import check_placeable, read_axes, short_hash
from equidyn.sweep._request import Overrides, Request, as_typed

Point = Mapping[str, Any]
"""A value for each searched key, as Optuna has it."""

_MOST_CHECKED_CHOICES = 20


class Space:
    """The keys of a request: one with several values is searched, and the others are fixed.

    Args:
        custom: The user's `custom_search_space`, which suggests further keys.
        as_grid: List the values of each range, for Optuna's `GridSampler`.

    Attributes:
        distributions: By searched key.
        fixed: The other keys.
        written: Each searched key's values, as they were typed.
    """

    def __init__(self, request: Request, custom: Callable[[Any, Trial], None] | None, as_grid: bool) -> None:
        file = request.files[0]
        if len(request.files) > 1 or len(file.grids) > 1 or file.when:
            raise InputError(
                f"{file.path} has `grids` or `when`, and a search has one space. For keys that depend on "
                "others, set hydra.sweeper.custom_search_space."
            )
        self._composer, self._custom = Composer(request.own_folders), custom
        self.distributions: dict[str, BaseDistribution] = {}
        self.fixed: Overrides = {}
        self.written: Overrides = {}
        for key, value in (file.grids[0] | request.typed).items():
            found = _distribution(key, value, self._composer.folders, as_grid)
            if isinstance(found, str):
                self.fixed[key] = found
            else:
                self.distributions[key], self.written[key] = found, as_typed(value)
        if not self.distributions and custom is None:
            raise InputError(
                "There is nothing to search. Give a key several values, as in "
                "'optimizer.lr=tag(log,interval(1e-4,1e-1))'."
            )
        if "seed" in self.distributions:
            warnings.warn(
                "seed is searched like any key, so the best trial may only be the luckiest. To average over "
                "seeds, fix it here and sweep the best trial's values afterwards.",
                stacklevel=1,
            )

    def default_folder(self, request: Request) -> Path:
        """The same for the same keys and values, whatever the number of trials or the launcher."""
        name = request.file_name or f"search-{self.fixed.get('experiment', 'quick')}"
        typed = {key: text for key, text in request.typed.items() if not is_incidental(key)}
        return Path("runs", f"{name}-{short_hash(typed)}" if typed else name)

    def extend(self, trial: Trial) -> None:
        """Let the user's function suggest its keys. As under Hydra, `user_attrs` has the fixed ones."""
        for key, text in self.fixed.items():
            trial.set_user_attr(key, text)
        if self._custom is None:
            return
        config = as_omegaconf(self._composer.resolve(self.fixed | self.overrides(trial.params), False))
        try:
            self._custom(config, trial)
        except Exception as error:
            raise InputError(
                f"hydra.sweeper.custom_search_space failed: {type(error).__name__}: {first_line(error)}."
            ) from None
        for key in sorted(self.overrides(trial.params).keys() & self.fixed.keys()):
            raise InputError(f"custom_search_space suggests {key}, which has a fixed value. Remove one.")

    def overrides(self, point: Point) -> Overrides:
        """`point` as it would be typed."""
        return {key.lstrip("+"): as_typed(value) for key, value in self.rounded(point).items()}

    def rounded(self, point: Point) -> dict[str, Any]:
        """With 0.3 for the 0.30000000000000004 of a range's steps."""
        stepped = [
            key for key, d in self.distributions.items() if isinstance(d, FloatDistribution) and d.step
        ]
        return {key: float(f"{value:.14g}") if key in stepped else value for key, value in point.items()}

    def config(self, point: Point) -> dict[str, Any]:
        """The resolved config of the run at `point`."""
        overrides = self.fixed | self.overrides(point)
        config = self._composer.resolve(overrides)
        check_placeable(overrides, config)
        return config

    def extremes(self, centre: Point) -> Iterator[Point]:
        """`centre`, and those points that differ from it in one key, which is at an end or another choice."""
        yield centre
        for key, distribution in self.distributions.items():
            yield from ({**centre, key: value} for value in _ends(distribution) if value != centre[key])


def _distribution(key: str, value: object, folders: Sequence[Path], as_grid: bool) -> BaseDistribution | str:
    """The distribution that Hydra's Optuna plugin makes of `value`, or its text if it is one value."""
    text = as_typed(value)
    override = None if isinstance(value, list) or is_path(key, text) else parse(respelled(key, text))
    sweep: Any = override.value() if override and override.is_sweep_override() else None
    is_log = "log" in getattr(sweep, "tags", ())
    try:
        if override and override.is_interval_sweep():
            if as_grid:
                raise ValueError("the grid sampler needs a list or a range")
            return _numbers(sweep.start, sweep.end, log=is_log)
        if is_log:
            raise ValueError("`log` is for an interval, as in tag(log,int(interval(8,64)))")
        if override and override.is_range_sweep() and not (sweep.shuffle or as_grid):
            return _numbers(sweep.start, sweep.stop, step=sweep.step)
    except ValueError as error:
        raise InputError(f"Cannot search {key}={text}: {first_line(error)}. Change its values.") from None
    choices = list(dict.fromkeys(read_axes({key: value}, folders)[key]))
    if getattr(sweep, "shuffle", False):  # or each command would have them in another order
        choices.sort()
    return CategoricalDistribution([_choice(key, text) for text in choices]) if choices[1:] else choices[0]


def _numbers(low: Any, high: Any, log: bool = False, step: Any = None) -> BaseDistribution:
    """Both ends are included."""
    if not all(isinstance(end, int | float) and math.isfinite(end) for end in (low, high)):
        raise ValueError("its ends must be finite numbers")
    if all(isinstance(number, int | None) for number in (low, high, step)):
        return IntDistribution(low, high, log=log, step=1 if step is None else step)
    return FloatDistribution(low, high, log=log, step=step)


def _choice(key: str, text: str) -> Any:
    """A number, a switch or null as itself, and anything else as it was typed."""
    override = None if is_name(key) or is_path(key, text) else parse(respelled(key, text))
    return override.value() if override and isinstance(override.value(), int | float | None) else text


def _ends(distribution: Any) -> Sequence[Any]:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[:_MOST_CHECKED_CHOICES]
    low, high = distribution.low, distribution.high
    if distribution.step or distribution.log:
        return low, high
    margin = 1e-9 * (high - low)  # an end such as dropout=1 is refused, but never drawn
    return low + margin, high - margin
