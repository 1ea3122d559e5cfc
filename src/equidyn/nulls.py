"""The reasons for null values. They travel with a dict of metrics, whose values stay None.

A probe attaches them with `explained`. Whatever merges or renames metrics on their way to a run folder does
so with `merged` and `renamed`, and whoever wants them asks `null_reasons`.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from yaml.representer import Representer, SafeRepresenter

NO_REASON = "No reason was given."


class _Explained(dict[str, Any]):
    """Metrics with the attribute `_reasons`. It prints, compares and is saved as any dict."""

    _reasons: dict[str, str]

    def __or__(self, other: Any) -> Any:
        return merged(self, other) if isinstance(other, dict) else NotImplemented

    def __ror__(self, other: Any) -> Any:
        return merged(other, self) if isinstance(other, dict) else NotImplemented

    def copy(self) -> Any:
        return merged(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # The one kind of dict with attributes that `torch.load(weights_only=True)` accepts.
        return OrderedDict, (), vars(self), None, iter(self.items())


SafeRepresenter.add_representer(_Explained, SafeRepresenter.represent_dict)
Representer.add_representer(_Explained, Representer.represent_dict)


def null_reasons(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Why each null value of `metrics` could not be had, by the metric's name.

    Args:
        metrics: What a probe or a `Monitor` returned. `|` and `copy()` keep the reasons; `dict(metrics)`,
            `{**metrics}` and updating another dict do not. NaN and infinity count as null.

    Examples:
        >>> import torch
        >>> from equidyn import Objective, probes
        >>> model = torch.nn.Linear(1, 1)
        >>> objective = Objective(model, lambda model, x: model(x).square().mean(), [torch.ones(2, 1)])
        >>> objective.optimizer = torch.optim.SGD(model.parameters(), lr=0)
        >>> null_reasons(probes.Stability()(objective))["stability/ratio"]
        'The learning rate is 0, so there is no threshold of stability.'
    """
    given = _given(metrics)
    return {
        name: given.get(name, NO_REASON if value is None else f"The value was {value}.")
        for name, value in metrics.items()
        if _is_null(value)
    }


def explained(metrics: Mapping[str, Any], reasons: str | Mapping[str, str]) -> dict[str, Any]:
    """`metrics`, with a reason for each value that is None and has none yet.

    Where a metric and its `_stderr` are both None, the metric's reason serves for both.

    Args:
        metrics: Values by name.
        reasons: A short sentence, or one for each name or glob of names, of which the first match counts.
            Keep it the same from step to step: a run folder records each change.

    Examples:
        >>> metrics = explained({"ratio": None, "size": 0.0}, {"ratio": "The size is 0."})
        >>> metrics, null_reasons(metrics)
        ({'ratio': None, 'size': 0.0}, {'ratio': 'The size is 0.'})
    """
    rules, found = {"*": reasons} if isinstance(reasons, str) else reasons, _given(metrics)

    def reason(name: str) -> str | None:
        if name in found or name in rules:
            return found.get(name) or rules[name]
        if (base := name.removesuffix("_stderr")) != name and _is_null(metrics.get(base, 0)):
            return reason(base)
        return next((text for pattern, text in rules.items() if fnmatchcase(name, pattern)), None)

    nulls = (name for name, value in metrics.items() if _is_null(value))
    return _with(metrics, {name: str(text) for name in nulls if (text := reason(name))})


def merged(*parts: Mapping[str, Any]) -> dict[str, Any]:
    """The metrics of all `parts`, with their reasons. Of two with one name, the later counts."""
    values: dict[str, Any] = {}
    reasons: dict[str, str] = {}
    for part in parts:
        values.update(part)
        reasons = {name: text for name, text in reasons.items() if name not in part} | _given(part)
    return _with(values, reasons)


def renamed(metrics: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """The metrics under other names, with their reasons."""
    values = {rename(name): value for name, value in metrics.items()}
    return _with(values, {rename(name): text for name, text in _given(metrics).items()})


def converted(metrics: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """The metrics with other values, such as NaN for None, and with their reasons."""
    return _with({name: convert(value) for name, value in metrics.items()}, _given(metrics))


def first_sentence(error: Exception) -> str:
    """An error's cause without its advice, as a reason."""
    return str(error).partition(". ")[0].rstrip(".") + "."


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _given(metrics: Mapping[str, Any]) -> dict[str, str]:
    reasons = vars(metrics).get("_reasons", {}) if isinstance(metrics, _Explained | OrderedDict) else {}
    return {name: text for name, text in reasons.items() if _is_null(metrics.get(name, 0))}


def _with(values: Mapping[str, Any], reasons: dict[str, str]) -> dict[str, Any]:
    if not reasons:
        return dict(values)
    metrics = _Explained(values)
    metrics._reasons = reasons
    return metrics
