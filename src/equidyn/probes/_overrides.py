"""A view of an objective in which some attributes of the model's modules are replaced."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from equidyn.objective import Objective

Overrides = Mapping[tuple[nn.Module, str], Any]


@contextmanager
def overridden(
    objective: Objective,
    overrides: Callable[[], Overrides],
    parameters: Mapping[str, nn.Parameter] | None = None,
) -> Iterator[Objective]:
    """The view, inside `measuring()`. `parameters` are as in `Objective.substituted`.

    The attributes are set before each pass, since the objective resets the modules then. They stay after
    it, since activation checkpointing runs the modules again in the backward pass.
    """
    originals: dict[nn.Module, dict[str, Any]] = {}

    def loss_fn(model: nn.Module, batch: Any) -> Tensor:
        for (module, name), value in overrides().items():
            originals.setdefault(module, dict(vars(module)))
            vars(module)[name] = value
        return objective.loss_fn(model, batch)

    with objective.measuring():
        try:
            yield objective.substituted(loss_fn, parameters)
        finally:  # an enclosing block may go on, with other probes
            for module, attributes in originals.items():
                vars(module).clear()
                vars(module).update(attributes)
