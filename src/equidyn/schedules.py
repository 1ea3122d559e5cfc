"""When to measure. A schedule depends on counts alone, never on the clock, so runs repeat."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from equidyn.errors import InputError, check_integer, check_number

DEFAULT_INTERVAL = 50
DEFAULT_BUDGET = 0.2
LONG_RUN = 2500  # steps; a longer run keeps to the default budget unless it is given a schedule
_ADVANCE = 0.15  # the share of a budget that uneven measurements may spend before it is earned
RULES = ("every_n_steps", "every_n_epochs", "per_decade", "at_steps")


@dataclass(frozen=True)
class Schedule:
    """At most one rule that proposes steps, and a budget that may skip some of them; see `Monitor`."""

    every_n_steps: int | None = None
    every_n_epochs: int | None = None
    per_decade: int | None = None
    budget: float | None = None
    at_steps: Sequence[int] | None = None

    def __post_init__(self) -> None:
        rules = [name for name in self.given() if name in RULES]
        for name in set(rules) - {"at_steps"}:
            check_integer(name, getattr(self, name))
        if self.at_steps is not None:
            if not isinstance(self.at_steps, Sequence) or isinstance(self.at_steps, str):
                raise InputError(f"at_steps is {self.at_steps!r}. Set it to a list such as [0, 50, 400].")
            for step in self.at_steps:
                check_integer("An entry of at_steps", step, least=0)
            object.__setattr__(self, "at_steps", tuple(self.at_steps))
        if len(rules) > 1:
            raise InputError(f"{rules[0]} and {rules[1]} are two schedules. Give one of them.")
        if self.budget is not None:
            check_number("budget", self.budget)

    def given(self) -> dict[str, Any]:
        """The settings that are not None, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def proposes(self, step: int, last_step: int, epoch: int, last_epoch: int) -> bool:
        """Whether the rule names a step after `last_step`, up to `step`; or likewise an epoch."""
        if self.at_steps is not None:
            return any(last_step < listed <= step for listed in self.at_steps)
        if self.every_n_epochs is not None:
            return epoch // self.every_n_epochs > last_epoch // self.every_n_epochs
        if self.per_decade is not None:
            return _marks(step, self.per_decade) > _marks(last_step, self.per_decade)
        n = self.every_n_steps or (DEFAULT_INTERVAL if self.budget is None else 1)
        return step // n > last_step // n

    def share(self, step: int, total_steps: int | None) -> float | None:
        """The budget that holds at `step`."""
        return (self if self.given() else self.limited(max(step, total_steps or 0), DEFAULT_BUDGET)).budget

    def limited(self, steps: int, budget: float | None) -> "Schedule":
        """This schedule, under `budget` if it has none of its own and `steps` make a long run."""
        return replace(self, budget=budget) if self.budget is None and steps > LONG_RUN else self


def _marks(step: int, per_decade: int) -> int:
    """How many of round(10^(i / per_decade)), for i = 0, 1, ..., are at most `step`."""
    return math.floor(per_decade * math.log10(step + 0.5)) + 1 if step > 0 else 0


def next_affordable_step(step: int, cost: float, spent: float, rate: float, total_steps: int | None) -> float:
    """When to measure again, after a measurement at `step` that cost `cost` and brought the total to `spent`.

    Each step earns `rate`. If the run's length is known, the measurements that the rest of the budget buys
    are spread evenly, ending with the one at the last step. Otherwise each is paid off before the next.
    """
    if cost == 0:  # the probe failed at once, or does not count its work
        return step + DEFAULT_INTERVAL
    if total_steps is None or step >= total_steps:
        return step + cost / rate
    affordable = (rate * total_steps - spent) // cost
    return step + (total_steps - step) / max(affordable, 1)


def next_step_in_credit(
    spent: float, first_cost: float, last_cost: float, rate: float, total_steps: int | None, has_rule: bool
) -> float:
    """As `next_affordable_step`, where one measurement's cost says little about the next one's.

    The first, which cost `first_cost`, is paid for over the whole run, and `last_cost` is kept back. The
    others wait until the work so far is earned. Steps that a rule proposes get an advance, since curvature
    changes fastest, and so costs most to follow, early in training.
    """
    if total_steps is None:
        return (spent - first_cost * (1 + has_rule)) / rate
    between = rate * total_steps - first_cost - last_cost
    if between <= 0:
        return total_steps
    advance = _ADVANCE * between * has_rule
    return total_steps * (spent - first_cost - advance) / (between - advance)
