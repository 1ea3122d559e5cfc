import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, ones

from equidyn import InputError, Monitor, Objective


def monitor_of(cost, **schedule):
    """Training takes 4 passes a step, and a measurement `cost`."""

    def probe(objective):
        objective.count(cost)
        return {"cost": cost}

    return Monitor(
        Objective(nn.Linear(1, 1), lambda model, x: model(x).sum(), [ones(4, 1)]), [probe], **schedule
    )


def measured(monitor, total, start=0):
    return [s for s in range(start, total + 1) if monitor.step(s, last=s == total, epoch=s // 7)]


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        ({}, [0, 50, 100, 110]),
        ({"every_n_epochs": 5}, [0, 35, 70, 105, 110]),
        ({"per_decade": 1}, [0, 1, 10, 100, 110]),
        ({"per_decade": 3}, [0, 1, 2, 5, 10, 22, 46, 100, 110]),
        ({"at_steps": [40, 3, 500]}, [3, 40]),
        ({"at_steps": [0, 110]}, [0, 110]),
        ({"at_steps": []}, []),
        ({"budget": 0.125}, [0, 20, 40, 60, 80, 100, 110]),
        ({"budget": 0.125, "total_steps": 110}, [0, 28, 56, 83, 110]),
        ({"budget": 0.125, "every_n_steps": 15}, [0, 30, 60, 90, 110]),
        ({"budget": 0.125, "examples_per_step": 2}, [0, 40, 80, 110]),
    ],
)
def test_each_schedule_names_its_steps(schedule, steps):
    assert measured(monitor_of(10, **schedule), 110) == steps


@given(total=st.integers(50, 400), cost=st.integers(1, 40), budget=st.floats(0.05, 0.5))
def test_a_budget_is_kept_and_used(total, cost, budget):
    spent = cost * len(measured(monitor_of(cost, budget=budget, total_steps=total), total))
    allowed = budget * 4 * total
    assert spent <= max(allowed, 2 * cost)
    assert spent >= min(allowed, cost * total) / 2 - cost


def test_only_a_long_run_without_a_schedule_keeps_to_the_default_budget():
    assert len(measured(monitor_of(800, total_steps=2500), 2500)) == 51
    assert measured(monitor_of(800, total_steps=4000), 4000) == [0, 1350, 2700, 4000]
    assert measured(monitor_of(800), 4000)[-4:] == [2500, 2550, 3550, 4000]
    assert len(measured(monitor_of(800, every_n_steps=50, total_steps=4000), 4000)) == 81


def test_a_restored_monitor_goes_on_as_if_never_stopped():
    schedule = {"budget": 0.125, "total_steps": 110}
    first, second = monitor_of(10, **schedule), monitor_of(10, **schedule)
    early = [step for step in range(41) if first.step(step)]
    second.load_state_dict(first.state_dict())
    assert early + measured(second, 110, start=40) == measured(monitor_of(10, **schedule), 110)


def test_mistakes_are_refused():
    with pytest.raises(InputError, match="two schedules"):
        monitor_of(1, every_n_steps=5, per_decade=3)
    with pytest.raises(InputError, match="budget is 0"):
        monitor_of(1, budget=0)
    with pytest.raises(InputError, match="number of finished epochs"):
        monitor_of(1, every_n_epochs=1).step(1)


def test_a_budget_warns_of_long_gaps_and_does_not_take_uncounted_work_as_free():
    with pytest.warns(UserWarning, match="as much as 200 training steps.*at least 2000 steps between"):
        monitor_of(800, budget=0.1).step(0)
    assert measured(monitor_of(0, budget=0.1), 110) == [0, 50, 100, 110]
