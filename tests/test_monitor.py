import pytest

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
