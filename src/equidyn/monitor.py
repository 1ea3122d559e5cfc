"""Running probes on a schedule, in any training loop."""

import warnings
from collections.abc import Sequence

from equidyn.errors import InputError, check_integer
from equidyn.objective import Objective
from equidyn.probes import Metrics, Probe


class Monitor:
    """Runs `probes` on `objective` at step 0, every `every_n_steps` optimiser steps, and the last step.

    A probe that fails costs a warning and the metric `failed/<probe>` = 1, never the training run.
    """

    def __init__(self, objective: Objective, probes: Sequence[Probe], every_n_steps: int = 50) -> None:
        check_schedule(probes, every_n_steps)
        self.objective, self.probes, self.every_n_steps = objective, list(probes), every_n_steps
        self._seen: int | None = None
        self._measured: int | None = None

    def step(self, step: int, *, last: bool = False) -> Metrics:
        """The metrics after `step` optimiser steps, or {} when nothing is due. `last` makes it due.

        A step that comes twice is measured once. A due step that the count jumps over is made up at once.
        """
        n = self.every_n_steps
        due = last or step % n == 0 or (self._seen is not None and step // n > self._seen // n)
        self._seen = step
        if not due or step == self._measured:
            return {}
        self._measured = step
        metrics: Metrics = {}
        for probe in self.probes:
            found = self._run(probe, step)
            if clashes := found.keys() & metrics.keys():
                raise InputError(f"Two probes both give {min(clashes)!r}. Put them in separate monitors.")
            metrics |= found
        return metrics

    def state_dict(self) -> dict[str, int | None]:
        return {"seen": self._seen, "measured": self._measured}

    def load_state_dict(self, state: dict[str, int | None]) -> None:
        self._seen, self._measured = state["seen"], state["measured"]

    def _run(self, probe: Probe, step: int) -> Metrics:
        try:
            with self.objective.measuring():  # users' own probes get the same protection as ours
                return {name: None if v is None else float(v) for name, v in probe(self.objective).items()}
        except Exception as error:
            name = probe_name(probe)
            warnings.warn(f"{name} failed at step {step}. {type(error).__name__}: {error}", stacklevel=3)
            return {f"failed/{name}": 1.0}


def probe_name(probe: Probe) -> str:
    return getattr(probe, "__name__", type(probe).__name__)


def check_schedule(probes: Sequence[Probe], every_n_steps: int) -> None:
    check_integer("every_n_steps", every_n_steps)
    if not isinstance(probes, Sequence) or any(isinstance(p, type) or not callable(p) for p in probes):
        raise InputError("probes must be a list of probe objects, such as [probes.HessianSpectrum()].")
