import pytest
import torch
from torch import distributed as dist

from equidyn import InputError, Monitor, Objective, probes


@pytest.fixture
def objective(mlp, mse, examples):
    return Objective(mlp, mse, [examples])


def loss(objective):
    return {"loss": objective.loss()}


@pytest.mark.parametrize(
    ("steps", "due"),
    [
        ([0, 1, 2, 3, 4, 5, 6], [0, 3, 6]),
        ([0, 0, 1, 1, 2, 2, 3, 3], [0, 3]),
        ([0, 2, 4, 6, 8], [0, 4, 6]),
        ([1, 2, 3], [3]),
    ],
)
def test_each_due_step_is_measured_once(objective, steps, due):
    monitor = Monitor(objective, [loss], every_n_steps=3)
    assert [step for step in steps if monitor.step(step)] == due


def test_the_last_step_is_measured_unless_it_just_was(objective):
    monitor = Monitor(objective, [loss], every_n_steps=3)
    assert monitor.step(3) and not monitor.step(3, last=True)
    assert not monitor.step(4) and monitor.step(4, last=True)


def test_a_failed_probe_is_recorded_and_its_damage_undone(objective):
    def vandal(objective):
        objective.parameters[0].data.zero_()
        raise RuntimeError("out of luck")

    before = objective.loss()
    with pytest.warns(UserWarning, match="vandal failed at step 0. RuntimeError: out of luck"):
        assert Monitor(objective, [vandal, loss]).step(0) == {"failed/vandal": 1, "loss": before}


def test_mistakes_in_the_set_up_are_refused(objective):
    with pytest.raises(InputError, match="every_n_steps is 0"):
        Monitor(objective, [loss], every_n_steps=0)
    with pytest.raises(InputError, match="probe objects"):
        Monitor(objective, [probes.Sharpness])
    with pytest.raises(InputError, match="both give 'loss'"):
        Monitor(objective, [loss, loss]).step(0)


def test_lazy_layers_postpone_the_first_measurement(mse, examples):
    model = torch.nn.LazyLinear(2, dtype=torch.float64)
    monitor = Monitor(Objective(model, mse, [examples]), [loss])
    assert monitor.step(0) == {} and model.has_uninitialized_params()
    expected = mse(model, examples).item()
    assert monitor.step(1) == {"loss": pytest.approx(expected)} and monitor.step(2) == {}


@pytest.mark.parametrize("sharder", ["FSDP", "DTensor"])
def test_sharded_weights_switch_the_probes_off_with_one_warning(objective, tmp_path, monkeypatch, sharder):
    from torch.distributed import fsdp, tensor

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        mesh = tensor.init_device_mesh("cpu", (1,))
        if sharder == "FSDP":
            fsdp.fully_shard(objective.model, mesh=mesh)
        else:
            tensor.distribute_module(objective.model, mesh)
        monitor = Monitor(objective, [loss, probes.LayerNorms()], every_n_steps=1)
        with pytest.warns(UserWarning, match=f"Under {sharder} the weights") as caught:
            found = [monitor.step(step) for step in range(3)]
    finally:
        dist.destroy_process_group()
    assert found == [{"failed/loss": 1, "failed/LayerNorms": 1}, {}, {}] and len(caught) == 1
