import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from equidyn import Monitor, Objective, probes


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).norm().item()


def test_the_update_is_the_last_step_that_was_really_taken(mlp, mse, examples, split):
    optimizer = torch.optim.AdamW(mlp.parameters(), lr=0.1)
    monitor = Monitor(Objective(mlp, mse, split(examples, [20, 4])), [probes.LayerNorms()], every_n_steps=2)
    assert monitor.step(0)["norms/0/update"] is None
    for step in range(1, 6):
        before = copy.deepcopy(mlp)
        optimizer.zero_grad()
        mse(mlp, split(examples, 4)[step]).backward()
        if step != 4:  # as when a gradient scaler skips a step
            optimizer.step()
        metrics = monitor.step(step)
        if step == 5:
            metrics = monitor.step(step, last=True)  # after it was observed
        for name in ("", "0", "2") if metrics else ():
            now, then = (list(model.get_submodule(name).parameters()) for model in (mlp, before))
            update = norm(a - b for a, b in zip(now, then, strict=True))
            gradient = norm(torch.autograd.grad(mse(mlp, examples), now))
            expected = {"weight": norm(now), "gradient": gradient, "update": update}
            for quantity, value in (expected | {"update_relative": update / norm(now)}).items():
                assert metrics[f"norms/{name}/{quantity}".replace("//", "/")] == pytest.approx(value)
        assert metrics.get("norms/update_steps") == (1 if step in (2, 4, 5) else None)


def test_its_state_survives_a_checkpoint_and_is_ignored_for_another_model(mlp, mse, examples):
    probe, objective, file = probes.LayerNorms(), Objective(mlp, mse, [examples]), io.BytesIO()
    probe.observe(objective, 3)
    torch.save(probe.state_dict(), file)
    restored = probes.LayerNorms()
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    mlp[2].bias.data[0] += 2
    assert restored(objective)["norms/update"] == pytest.approx(2)
    assert restored(Objective(nn.Linear(3, 2).double(), mse, [examples]))["norms/update"] is None


@pytest.mark.parametrize("is_permanent", [False, True])
def test_weights_that_change_places_give_no_update(mlp, mse, examples, is_permanent):
    monitor = Monitor(Objective(mlp, mse, [examples]), [probes.LayerNorms()], every_n_steps=1)
    monitor.step(0)
    prune.identity(mlp[0], "weight")  # it puts the weight after the bias
    if is_permanent:
        prune.remove(mlp[0], "weight")
    assert [monitor.step(step)["norms/update"] for step in (1, 2)] == [None, 0]
