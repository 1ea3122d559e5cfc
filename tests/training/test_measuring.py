import pytest

from equidyn import InputError, load_runs, probes
from equidyn.config.compose import resolve_config
from equidyn.schedules import Schedule
from equidyn.training._probes import SectionCallback

from .parts import plans_of, task_of

CHEAP = ("tracked", "update")
DEFAULTS = (*CHEAP, "hessian", "sharpness", "gradient_noise", "equivariance")
UNSPACED = [f"callbacks.{name}.auto.measurements=null" for name in DEFAULTS]


def plans(*overrides, ranks=1):
    config = resolve_config(["model.width=8", "model.depth=2", *overrides])
    return plans_of(task_of(config), ranks)


def test_all_callbacks_run_every_probe_without_a_failure(two_runs):
    used = {type(plan.probe).__name__ for plan in plans("callbacks=all", "model=group").values()}
    assert used == set(probes.__all__) - {"Metrics", "Probe"}
    assert not load_runs(two_runs)["metric"].str.startswith("failed/").any()


def test_the_probes_share_one_budget_unless_a_schedule_is_typed():
    shared = {name: plan.long_budget for name, plan in plans("callbacks.auto_interval=9", *UNSPACED).items()}
    assert sum(shared[name] for name in DEFAULTS if name not in CHEAP) == pytest.approx(0.2)
    assert (shared["hessian"], shared["tracked"]) == pytest.approx((0.2 * 12 / 27, 0.2 * 12 / 42))
    assert sum(plan.schedule.budget for plan in plans("callbacks.budget=0.3").values()) == pytest.approx(0.3)
    typed = plans("callbacks.per_decade=4", "callbacks.hessian.every_n_epochs=2")
    assert (typed["sharpness"].schedule, typed["sharpness"].long_budget) == (Schedule(per_decade=4), None)
    assert (typed["hessian"].schedule, typed["hessian"].long_budget) == (Schedule(every_n_epochs=2), None)


def intervals(steps, *overrides):
    found = plans(*overrides)
    return [SectionCallback(found[name], None).schedule_for(steps).every_n_steps for name in DEFAULTS]


def test_each_default_probe_is_spaced_by_its_cost_unless_a_schedule_is_set():
    assert intervals(300) == [6, 6, 150, 50, 50, 50]
    assert intervals(10_000) == [66, 66, 5000, 500, 500, 500]
    assert intervals(10_000, "callbacks.every_n_steps=7") == [7] * 6
    assert intervals(10_000, "callbacks.budget=0.5") == [50] * 6
    assert intervals(10_000, "callbacks.hessian.every_n_steps=7") == [66, 66, 7, 500, 500, 500]
    assert intervals(10_000, "callbacks.at_steps=[3]") == [None] * 6


def test_typing_auto_gives_the_default_schedule():
    assert intervals(300, "callbacks.every_n_steps=auto") == intervals(300)
    config = resolve_config(["scale=paper", "callbacks.every_n_steps=auto"])["callbacks"]
    assert (config["every_n_epochs"], config["budget"]) == (None, "auto")


def test_a_key_that_follows_the_interval_gets_one_that_all_probes_keep():
    follows = "checkpoint_every_n_steps=${callbacks.every_n_steps}"
    assert resolve_config([follows])["checkpoint_every_n_steps"] == 50
    assert intervals(300, follows) == [50] * 6
    assert intervals(300, "callbacks.hessian.every_n_steps=${..every_n_steps}") == [50] * 6


def test_skipping_idle_steps_changes_no_value_and_an_early_end_is_measured(run):
    keys = ["callbacks=none", "callbacks.update.enabled=true", "callbacks.every_n_steps=5"]
    keys += ["trainer.max_steps=11", "optimizer.schedule=constant"]

    def curve(*more):
        return load_runs(run(*keys, *more)).query("metric == 'update/norm' and step > 0")

    skipping, stepping = curve(), curve("early_stopping.patience=99")
    assert skipping["step"].tolist() == [5, 10, 11]
    assert skipping["value"].tolist() == stepping["value"].tolist()
    assert curve("early_stopping.patience=1", "early_stopping.min_delta=99")["value"].notna().all()


def test_sharpness_starts_warm_only_in_the_defaults():
    assert plans()["sharpness"].probe.warm_start
    for override in ("every_n_steps=50", "sharpness.per_decade=2", "sharpness.warm_start=false"):
        assert not plans(f"callbacks.{override}")["sharpness"].probe.warm_start
    assert not plans("callbacks=none", "callbacks.sharpness.enabled=true")["sharpness"].probe.warm_start


def test_the_tracker_has_one_training_batch_and_audits_on_four():
    tracked = plans("batch_size=6")["tracked"]
    assert (tracked.probe.examples, tracked.batch_size, tracked.examples) == (6, 6, 24)
    alone = plans("callbacks.tracked.examples=4", "callbacks.tracked.audits=false")["tracked"]
    assert (alone.probe.examples, alone.batch_size, alone.examples) == (None, 4, 4)


def test_a_long_run_keeps_to_the_budget(run, monkeypatch):
    monkeypatch.setattr("equidyn.schedules.LONG_RUN", 5)
    only_noise = ["callbacks=none", "callbacks.gradient_noise.enabled=true"]
    runs = load_runs(run(*only_noise, "trainer.max_steps=25", "callbacks.budget=auto"))
    # A fifth of 25 steps of 8 examples buys three measurements of 12.
    assert list(runs.query("metric == 'noise/trace'")["step"]) == [0, 16, 25]


def test_the_split_is_refused_for_a_plain_network_or_left_out_of_all():
    with pytest.raises(InputError, match=r"model\.init=equivariant"):
        plans("callbacks.split.enabled=true")
    with pytest.warns(UserWarning, match="split is left out"):
        assert "split" not in plans("callbacks=all")


def test_batch_sharpness_is_taken_at_the_optimisers_batch():
    plan = plans("callbacks.batch_sharpness.enabled=true", "trainer.accumulate_grad_batches=3", ranks=2)
    assert (plan["batch_sharpness"].probe.batch_size, plan["batch_sharpness"].examples) == (48, 192)


def test_two_sections_with_one_probe_never_share_a_curve():
    both = plans("callbacks.big._target_=equidyn.probes.HessianSpectrum")
    metrics = {"hessian/eig_1": 1.0}
    assert both["hessian"].named(metrics) == both["hessian"].named(metrics) == metrics
    with pytest.warns(UserWarning, match=r"same metrics as callbacks\.hessian"):
        assert both["big"].named(metrics) == {"big/hessian/eig_1": 1.0}
