"""A probe for orbits.yaml: each irrep's curvature on whole orbits of the measuring set."""

from dataclasses import dataclass
from typing import cast

import torch

from equidyn import Objective
from equidyn.probes import IrrepSpectrum
from equidyn.probes.protocol import Metrics
from equidyn.training._tasks import Task


def on_orbits(objective: Objective) -> Objective:
    """Each batch is one example under every rotation, so the batches stay independent."""
    task = cast(Task, objective.model)
    examples = [[x[None], y[None]] for batch in objective.batches for x, y in zip(*batch, strict=True)]
    orbits = [[task.transform(example, g) for g in range(len(task.in_type.group))] for example in examples]
    batches = [[torch.cat(parts) for parts in zip(*orbit, strict=True)] for orbit in orbits]
    return Objective(task, objective.loss_fn, batches, cache_bytes=objective.cache_bytes)


@dataclass(frozen=True)
class IrrepsOnOrbits:
    """On single examples, E gathers in one direction the curvature that an orbit spreads over two."""

    tol: float
    max_matvecs: int

    def __call__(self, objective: Objective) -> Metrics:
        probe = IrrepSpectrum(tol=self.tol, max_matvecs=self.max_matvecs, layers=False)
        return {f"orbits/{name}": value for name, value in probe(on_orbits(objective)).items()}
