"""The probe protocol: what a probe is, and what it may declare about itself.

A probe is any callable from an `Objective` to a dict of metrics, so a plain function will do. All else is
optional, and `ProbeInfo` lists it. The built-in probes use nothing but this protocol and `Objective`'s public
methods.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import nn

from equidyn.errors import InputError, check_choice, check_integer
from equidyn.linalg import affordable_rows
from equidyn.nulls import explained
from equidyn.objective import Objective

__all__ = [
    "MemoryUse",
    "Metrics",
    "Probe",
    "ProbeInfo",
    "Unmeasurable",
    "divisible",
    "explained",
    "read_only",
]

Metrics = dict[str, float | None]
"""Values by name. None stands for a value that could not be had, and `explained` says why."""

Probe = Callable[[Objective], Metrics]
"""A measurement of an objective at the model's current weights."""

Pass = Literal["forward", "loss", "gradient", "hessian", "gauss_newton"]

F = TypeVar("F", bound=Callable[..., Any])


class Unmeasurable(InputError):
    """The probe does not apply to this training. A monitor warns once, and gives None for `null_metrics`."""


def divisible(call: F) -> F:
    """Marks a probe, or a probe's `__call__`, as one whose work the ranks of a distributed run may share.

    It must take its numbers from what the objective and the curvature matrices return. A hook, say, would
    see only the batches of its own rank. On `__call__`, the mark is not inherited by a subclass that
    overrides that method. On a class it is, like the attribute `divisible = True`.

    Examples:
        >>> @divisible
        ... def worst_batch(objective):
        ...     return {"loss/worst_batch": max(objective.batch_losses())}
        >>> ProbeInfo(worst_batch).divisible
        True
    """
    call.divisible = True  # type: ignore[attr-defined]
    return call


def read_only(observe: F) -> F:
    """Marks an `observe` method that neither runs nor changes the model, and draws no random numbers.

    It then runs outside `objective.measuring()`, which would copy the weights at every step.
    """
    observe.read_only = True  # type: ignore[attr-defined]
    return observe


@dataclass(frozen=True)
class MemoryUse:
    """What a probe holds at its peak. `equidyn train` converts it to bytes, and leaves out what cannot fit.

    Attributes:
        costliest_pass: Over one batch: `"forward"` without a graph, `"loss"` with one, a `"gradient"`, or a
            `"hessian"`- or `"gauss_newton"`-vector product.
        vectors: The number of flat vectors, each as long as the weights, that it holds beside that pass.
        basis: The least and the most further vectors, of which it takes as many as fit in 1 GiB.
        other_passes: Passes whose memory it holds at the same time as the costliest one's.
        keeps_graphs: Whether the batches' graphs are cached from one matrix-vector product to the next.
        parameters: The patterns that it passes to `Objective.restricted`, if any.
        filter_space: Whether its vectors hold the convolutions' dense filters instead of the weights.
        model_only: Whether it runs the model in eval mode, without the loss.
    """

    costliest_pass: Pass = "forward"
    vectors: int = 10
    _: KW_ONLY
    basis: tuple[int, int] = (0, 0)
    other_passes: tuple[Pass, ...] = ()
    keeps_graphs: bool = True
    parameters: str | Sequence[str] | None = None
    filter_space: bool = False
    model_only: bool = False

    def __post_init__(self) -> None:
        for kind in (self.costliest_pass, *self.other_passes):
            check_choice("pass", kind, get_args(Pass))
        check_integer("vectors", self.vectors, least=0)

    def count_vectors(self, length: int, dtype: torch.dtype) -> int:
        """`vectors` and `basis` together, for vectors of this `length`."""
        least, most = self.basis
        return self.vectors + max(least, min(most, affordable_rows(length, dtype)))


@dataclass(frozen=True)
class ProbeInfo:
    """What `probe` declares, with the default for all that it leaves out.

    A probe declares something by having an attribute or a method of the same name as here. It may also
    have `observe(objective, step)`, which a monitor calls at every step, and `state_dict()` with
    `load_state_dict(state)`, which go with the monitor's own.
    """

    probe: Probe

    @property
    def name(self) -> str:
        """The function's or class's name, as in the metric `failed/<name>`."""
        return getattr(self.probe, "__name__", type(self.probe).__name__)

    @property
    def divisible(self) -> bool:
        """Whether ranks may share the work; see the decorator `divisible`."""
        return getattr(self.probe, "divisible", hasattr(type(self.probe).__call__, "divisible"))

    @property
    def observes(self) -> bool:
        """Whether it has `observe`, and so depends on the steps before a measurement."""
        return hasattr(self.probe, "observe")

    @property
    def looks_back(self) -> int | None:
        """How many steps before a measurement `observe` must see. By default None, which is all of them."""
        return getattr(self.probe, "looks_back", None) if self.observes else 0

    @property
    def finishes(self) -> bool:
        """Whether it has `finish(objective)`, which gives costlier metrics for its latest measurement.

        A monitor calls that after the last step's measurement. Its budget then expects the first and the last
        to cost more than those between.
        """
        return hasattr(self.probe, "finish")

    @property
    def extra_last_passes(self) -> float:
        """How many more passes the last measurement, with `finish`, takes than the first. By default 0."""
        return getattr(self.probe, "extra_last_passes", 0.0)

    @property
    def needs_optimizer(self) -> bool:
        """Whether it reads `objective.optimizer`, and so cannot measure weights alone. By default not."""
        return getattr(self.probe, "needs_optimizer", False)

    @property
    def fewest_batches(self) -> int:
        """The least number of batches in its measuring set. By default 1."""
        return getattr(self.probe, "fewest_batches", 1)

    @property
    def of_training_batches(self) -> bool:
        """Whether its measuring batches should have the size of the training batches. By default not."""
        return getattr(self.probe, "of_training_batches", False)

    @property
    def of_few_batches(self) -> bool:
        """Whether it runs so often that its set should not be cut up for a standard error. By default not."""
        return getattr(self.probe, "of_few_batches", False)

    def at_optimizer_batch(self, examples: int) -> Probe | None:
        """A copy of the probe for optimiser steps on so many examples. None if it does not depend on that."""
        adapt = getattr(self.probe, "at_optimizer_batch", None)
        return adapt(examples) if adapt else None

    def check_model(self, model: nn.Module) -> None:
        """Raise `InputError`, before training starts, if the probe cannot measure this model."""
        if check := getattr(self.probe, "check_model", None):
            check(model)

    def check_optimizer(self, optimizer: torch.optim.Optimizer | None) -> None:
        """Raise `Unmeasurable` if the probe cannot serve this optimiser. A monitor asks at its first step."""
        if check := getattr(self.probe, "check_optimizer", None):
            check(optimizer)

    @property
    def null_metrics(self) -> Sequence[str]:
        """The metrics that are None where it raises `Unmeasurable`. By default none, and it has failed."""
        return getattr(self.probe, "null_metrics", ())

    def memory_use(self, batches: int) -> MemoryUse:
        """Its memory on a measuring set of so many batches. By default, a forward pass and 10 vectors."""
        use = self.probe.memory_use(batches) if hasattr(self.probe, "memory_use") else MemoryUse()
        if not isinstance(use, MemoryUse):
            raise InputError(f"{self.name}.memory_use gave {use!r}. Return a probes.protocol.MemoryUse.")
        return use
