"""The ends of the Hessian's spectrum, in filter coordinates."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from equidyn.objective import Objective
from equidyn.probes.curvature import HessianSpectrum
from equidyn.probes.filter_space import current_filters, filter_unit, filter_view, zero_parameter
from equidyn.probes.protocol import MemoryUse, Metrics, divisible


@dataclass(frozen=True, kw_only=True)
class FilterSpectrum(HessianSpectrum):
    """`HessianSpectrum` by the dense filters that reach the convolutions, as `filter/eig_1` and so on.

    That takes in the directions that a strict model cannot move in, and no longer depends on how a layer
    parametrises its filter. Biases, norms, other layers and a penalty on the parameters are held fixed.

    Args:
        scaled: Measure each layer's filter in units of its own norm, as `filter_scaled/eig_1` and so on.
    """

    scaled: bool = False

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        return replace(super().memory_use(batches), filter_space=True)

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring():
            filters = current_filters(objective)
            leaves = {name: zero_parameter(filter.numel(), filter) for name, filter in filters.items()}
            changes = {
                name: partial(torch.mul, leaves[name], filter_unit(filters[name], self.scaled))
                for name in filters
            }
            parameters = {f"{name}.weight".lstrip("."): leaf for name, leaf in leaves.items()}
            with filter_view(objective, changes, parameters) as view:
                return super().__call__(view)

    @property
    def metric_prefix(self) -> str:
        """What the metrics' names start with, such as `filter`."""
        start = "filter_scaled" if self.scaled else "filter"
        return self.name or f"{start}_{super().metric_prefix}".replace("_hessian", "", 1)
