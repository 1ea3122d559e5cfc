"""The size of each layer's weights, gradient and update."""

from typing import Any

from torch import Tensor

from equidyn.linalg import length
from equidyn.nulls import explained
from equidyn.objective import Objective
from equidyn.probes.protocol import MemoryUse, Metrics, divisible, read_only
from equidyn.probes.uncertainty import refuse_infinite
from equidyn.probes.update import CHANGED, NO_STEP, UNSEEN


class LayerNorms:
    """`norms/<layer>/weight`, `gradient`, `update` and `update_relative`, and the same without a layer.

    The gradient is that of the measuring set. The update is the change that the last optimiser step really
    made, with momentum, clipping and weight decay; `update_relative` divides it by the weights' norm. It
    is None until `observe` has seen the weights before that step, which a Monitor does. If steps go by
    unobserved it spans them all, and `norms/update_steps` says how many there were. It is None for
    a step at which weights were registered anew or reordered, as by pruning.
    """

    def __init__(self) -> None:
        self._layers: dict[str, list[int]] = {}
        self._order: list[str] | None = None  # of the parameters; an older checkpoint lacks it
        # The last two steps, since one may be measured after it is seen.
        self._seen: list[tuple[int, Tensor]] = []

    @read_only
    def observe(self, objective: Objective, step: int) -> None:
        """Keep a copy of the weights after this `step`."""
        earlier = [seen for seen in self._comparable(objective) if seen[0] < step]
        self._seen = [*earlier[-1:], (step, objective.point())]
        self._layers, self._order = _layout(objective), list(objective.named_parameters())

    def state_dict(self) -> dict[str, Any]:
        """The weights of the last two steps, and their layout."""
        return {"layers": self._layers, "order": self._order, "seen": [list(seen) for seen in self._seen]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state_dict()`."""
        self._layers, self._seen = state["layers"], [(step, weights) for step, weights in state["seen"]]
        self._order = state.get("order")

    def _comparable(self, objective: Objective) -> list[tuple[int, Tensor]]:
        """The weights that were seen, if each entry still stands for the same weight."""
        same_order = self._order in (None, list(objective.named_parameters()))
        return self._seen if same_order and _layout(objective) == self._layers else []

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        return MemoryUse("gradient")

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        with objective.measuring():
            return self._norms(objective)

    def _norms(self, objective: Objective) -> Metrics:
        weights, gradient = objective.point(), objective.loss_and_gradient()[1]
        refuse_infinite(gradient)
        now = objective.step
        earlier = [seen for seen in self._comparable(objective) if now is None or seen[0] < now]
        update = weights - earlier[-1][1].to(weights) if earlier else None

        metrics: Metrics = {"norms/update_steps": now - earlier[-1][0] if earlier and now else None}
        places = {"norms": slice(None)} | {f"norms/{name}": at for name, at in objective.layers.items()}
        for prefix, at in places.items():
            size, change = length(weights[at]), None if update is None else length(update[at])
            metrics[f"{prefix}/weight"] = size
            metrics[f"{prefix}/gradient"] = length(gradient[at])
            metrics[f"{prefix}/update"] = change
            metrics[f"{prefix}/update_relative"] = change / size if size and change is not None else None
        if update is not None:
            return explained(
                metrics, {"*_relative": "The weights are 0.", "*_steps": "The step is not known."}
            )
        if now == 0:
            return explained(metrics, NO_STEP)
        return explained(metrics, CHANGED if self._seen and not self._comparable(objective) else UNSEEN)


def _layout(objective: Objective) -> dict[str, list[int]]:
    return {name: [at.start, at.stop] for name, at in objective.layers.items()}
