"""The error of `UpdateCurvature` and of a warm-started `Sharpness` at 20 steps of a run on the smoke data.

The step's derivatives are compared with autograd in float64, and the worst case with a cold ascent of
2 x 30 steps, all on the same 8 examples. Arguments are those of `equidyn train` that choose the model, the
data, `seed` and `trainer.max_steps`. It trains with Adam and a cosine schedule, as `experiment=quick` does.
"""

import copy
import sys

import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import default_collate

from equidyn import Hessian, Monitor, Objective, probes
from equidyn.config.compose import resolve_config
from equidyn.models import build_network
from equidyn.training._data import load_splits
from equidyn.training._probes import total_loss
from equidyn.training._tasks import build_task


def exact_derivatives(objective: Objective, before: Tensor) -> tuple[float, float]:
    """The slope and the curvature at the weights `before`, toward the present ones."""
    batches = [[part.double() for part in batch] for batch in objective.batches]
    wide = Objective(copy.deepcopy(objective.model).double(), total_loss, batches, check_derivatives=False)
    step = wide.point() - before.double()
    direction = step / step.norm()
    with wide.displaced(-step):
        return float(wide.loss_and_gradient()[1] @ direction), float(Hessian(wide) @ direction @ direction)


def errors(objective: Objective, before: Tensor, found: dict[str, float]) -> dict[str, float]:
    """Each value over its reference, minus 1."""
    cold, longest = (
        probes.Sharpness(kinds=["worst"], ascent_steps=steps)(objective)["sharpness/worst"]
        for steps in (10, 30)
    )
    slope, curvature = exact_derivatives(objective, before)
    return {
        "worst case, warm": found["sharpness/worst"] / longest - 1,
        "worst case, cold": cold / longest - 1,
        "slope": found["update/slope"] / slope - 1,
        "curvature": found["update/curvature"] / curvature - 1,
    }


if __name__ == "__main__":
    config = resolve_config(["trainer.max_steps=10000", "seed=1", *sys.argv[1:]])
    splits, steps = load_splits(config), config["trainer"]["max_steps"]
    torch.manual_seed(config["seed"])
    task = build_task(build_network(config["model"], config["task"]), config)
    task.adapt_to(splits)

    def batch() -> list[Tensor]:
        return default_collate([splits.train[i] for i in torch.randperm(len(splits.train))[:8].tolist()])

    objective, optimizer = Objective(task, total_loss, [batch()]), torch.optim.Adam(task.parameters(), 3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=1e-5)
    chosen = [probes.UpdateCurvature(), probes.Sharpness(kinds=["worst"], warm_start=True)]
    monitor, rows, passes = Monitor(objective, chosen, steps // 20), [], []
    monitor.step(0)
    for step in range(1, steps + 1):
        before, objective.passes = objective.point(), 0
        optimizer.zero_grad()
        total_loss(task, batch()).backward()
        optimizer.step()
        scheduler.step()
        if found := monitor.step(step):
            passes.append(objective.passes / 8)
            rows.append(errors(objective, before, found))
    table = 100 * pd.DataFrame(rows).abs()
    print("Errors in percent:", table.quantile([0.5, 0.95, 1]).round(3), sep="\n")
    print(f"Both probes together take {sum(passes) / len(passes):.1f} gradients a point.")
