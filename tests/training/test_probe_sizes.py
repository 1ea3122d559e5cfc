"""A probe that cannot fit in memory is left out before training, and the warning says what would fit."""

import json
import re
import signal
import warnings

import pytest
import torch
import yaml
from torch import nn
from torch.profiler import ProfilerActivity, profile

from equidyn import Hessian, InputError, Objective, load_runs, memory
from equidyn.config.compose import resolve_config
from equidyn.config.yaml_files import choices
from equidyn.ops import _library
from equidyn.training import find_checkpoints, measure, train
from equidyn.training._memory import MemoryBudget, PassTracer, find_oversized, fit_probes
from equidyn.training._probes import plan_probes, total_loss

from .attempts import STEP, Attempt, at_batch, checkpoint, configured, launch, meta, send, trap
from .parts import limit_memory, task_of
from .test_experiments import MODELS, with_model

CPU, GPU, MIB = torch.device("cpu"), torch.device("cuda"), 2**20
# With these a step and a gradient fit in `TIGHT` bytes, and a Hessian-vector product does not.
WIDE = {"model.width": 16, "batch_size": 256, "data.count": 768, "callbacks.examples": 256}
WIDE |= {"data.jitter": 0, "trainer.max_steps": 2, "callbacks.norms.enabled": False}
TIGHT = 3.5 * MIB


@pytest.fixture
def gpu(monkeypatch):
    """Pretend that there is a GPU with so many bytes. Nothing is run on it."""

    def gpu(size, kernels=True):
        monkeypatch.setattr(memory, "device_memory", lambda device: size)
        solvers = {"cpu": _library.SOLVERS["cpu"]} | ({"cuda": None} if kernels else {})
        monkeypatch.setattr(_library, "SOLVERS", solvers)

    return gpu


def frames(side, count=10_000):
    return [(torch.randn(2, side, side), torch.randn(1, 2, side, side))] * count


def pair_of(examples):
    return torch.utils.data.default_collate(examples[:2])


def advised(reason):
    """The keys in a message, as they would be typed."""
    return [word.rstrip(".") for word in re.findall(r"[\w.]+=\S+", reason.partition("It fits with:")[2])]


def areas(folder):
    return {metric.partition("/")[0] for metric in load_runs(folder)["metric"]}


def test_a_probe_is_left_out_and_recorded_and_the_warnings_keys_bring_it_back(tmp_path, monkeypatch):
    roomy = train(configured(tmp_path / "roomy", WIDE))
    limit_memory(TIGHT, monkeypatch.setattr)
    with pytest.warns(UserWarning, match="callbacks.hessian is left out: it needs about") as caught:
        tight = train(configured(tmp_path / "tight", WIDE))
    entry = meta(tight)["left_out_probes"]["hessian"]
    assert entry["from_step"] == 0
    assert entry["reason"] in [str(warning.message) for warning in caught]
    assert "left_out_probes" not in meta(roomy)
    assert areas(roomy) - areas(tight) == {"hessian"}
    assert "noise" in areas(tight)
    torch.testing.assert_close(
        checkpoint(tight)["state_dict"], checkpoint(roomy)["state_dict"], rtol=0, atol=0
    )

    keys = {key: yaml.safe_load(value) for key, value in (one.split("=") for one in advised(entry["reason"]))}
    assert keys["batch_size"] * keys["trainer.accumulate_grad_batches"] == 256 * 2
    followed = train(configured(tmp_path / "followed", WIDE | keys))
    assert "hessian" not in meta(followed).get("left_out_probes", {})
    assert areas(followed) == areas(roomy)


def test_measuring_afterwards_leaves_out_what_cannot_fit_and_refuses_if_nothing_can(tmp_path, monkeypatch):
    config = configured(tmp_path / "run", WIDE | {"callbacks.at_steps": [], "callbacks.every_n_steps": None})
    saved = find_checkpoints(train(config) / "checkpoints" / "last.ckpt")
    limit_memory(TIGHT, monkeypatch.setattr)
    with pytest.warns(UserWarning, match="callbacks.hessian is left out"):
        folder, _ = measure(saved, config | {"run_dir": str(tmp_path / "again")}, trust=True)
    assert areas(folder) == {"noise"}
    assert any("left_out_probes" in file.read_text() for file in folder.rglob("*.json*"))

    config["callbacks"]["gradient_noise"]["enabled"] = False
    with pytest.raises(InputError, match=r"It fits with: callbacks.hessian.batch_size="):
        measure(saved, config | {"run_dir": str(tmp_path / "none")}, trust=True)
    assert not (tmp_path / "none").exists()


def test_what_one_rank_cannot_fit_all_leave_out(tmp_path):
    config = configured(tmp_path / "run", WIDE | {"trainer.devices": 2, "trainer.val_check_interval": 2})
    statuses, reports = launch(config, {1: lambda: limit_memory(2 * TIGHT)})
    assert statuses == [0, 0], reports
    assert "hessian" in meta(tmp_path / "run")["left_out_probes"]
    assert areas(tmp_path / "run") & {"hessian", "noise", "failed"} == {"noise"}


@pytest.mark.parametrize("tight_at_first", [True, False])
def test_a_probe_is_left_out_from_the_first_attempt_that_cannot_fit_it(tmp_path, tight_at_first):
    config = configured(folder := tmp_path / "run", WIDE)

    def first():
        trap(STEP, send(signal.SIGTERM), at_batch(1))
        if tight_at_first:
            limit_memory(TIGHT)

    assert Attempt(config, first).wait() == 143
    second = Attempt(config, lambda: tight_at_first or limit_memory(TIGHT))
    assert second.wait() == 0, second.report
    steps = load_runs(folder).query("metric == 'hessian/eig_1'")["step"].tolist()
    assert steps == ([] if tight_at_first else [0])
    assert meta(folder)["left_out_probes"]["hessian"]["from_step"] == (0 if tight_at_first else 1)
    assert ("hessian" in meta(folder)["measuring_sets"]) != tight_at_first


@pytest.mark.parametrize(
    ("arguments", "side", "size", "expected"),
    [
        ("callbacks=all model=group", 256, 4000 * MIB, "batch_size"),
        ("model.norm=batch callbacks.gradient_noise.examples=8", 256, 700 * MIB, "examples=24"),
        ("callbacks.hessian.examples=9000", 256, 6000 * MIB, "examples"),
        ("callbacks.examples=4", 256, 210 * MIB, "finite_difference=true"),
        ("model.width=256 callbacks.hessian.k=50", 4, 1000 * MIB, "k=1"),
    ],
)
def test_following_all_the_advice_makes_every_probe_fit(gpu, arguments, side, size, expected):
    def left_out(*more):
        task = task_of(config := resolve_config(["experiment=smoke", *arguments.split(), *more]))
        with warnings.catch_warnings(action="ignore"):
            plans = plan_probes(config["callbacks"], task)
        reasons = fit_probes(plans, task, frames(side), GPU)[1]
        return [reason for reason in reasons.values() if "is left out" in reason]

    gpu(size)
    reasons = left_out()
    assert all(map(advised, reasons)), reasons
    keys = [key for reason in reasons for key in advised(reason) if key.startswith("callbacks.")]
    assert any(expected in key for key in keys), reasons
    assert left_out(*keys) == []


def test_only_the_check_in_float64_is_left_out_where_the_probe_fits_without_it(gpu, task):
    small = task("callbacks=none", "callbacks.hessian.enabled=true", "callbacks.examples=2")
    (plan,), examples = plan_probes(small.config["callbacks"], small), frames(512)
    budget = MemoryBudget(PassTracer(small, pair_of(examples), GPU, torch.float32), len(examples))
    gpu(1.2 * budget.estimate(plan))
    (kept,), reasons = fit_probes([plan], small, examples, GPU)
    assert not kept.check_derivatives
    assert list(reasons) == ["hessian.check_derivatives"]


def test_the_twins_are_counted_where_a_device_has_no_kernels(gpu, task):
    deformable, examples = task("model=deformable", "model.depth=2"), frames(128)
    plans = plan_probes(deformable.config["callbacks"], deformable)
    gpu(400 * MIB)
    assert fit_probes(plans, deformable, examples, GPU)[1] == {}
    gpu(400 * MIB, kernels=False)
    assert "Reinstall equidyn with nvcc" in fit_probes(plans, deformable, examples, GPU)[1]["hessian"]


def allocated_at_most(work):
    """By the allocator's own events."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return (
        torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max().item()
    )


class ReadsValues(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(2, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 2, 1))

    def forward(self, x):
        return self.layers(x / x.abs().max().item())


class KeepsAGrid(ReadsValues):
    def __init__(self):
        super().__init__()
        self.grids, self.gain = {}, torch.ones(2, 1, 1)

    def forward(self, x):
        return self.gain * self.layers(x + self.grids.setdefault(x.shape, torch.ones_like(x)))


@pytest.mark.parametrize(
    "model",
    [
        "model=group",
        "model=deformable",
        *(f"model._target_={__name__}.{n} model.name=own" for n in ("ReadsValues", "KeepsAGrid")),
    ],
)
def test_a_products_estimate_is_near_what_the_allocator_gives_out_and_changes_nothing(task, model):
    small, examples = (
        task(*model.split(), "model.width=16", "model.norm=batch", "model.dropout=0.1"),
        frames(32),
    )
    tracer, batch = PassTracer(small, pair_of(examples), CPU, torch.float32), pair_of(examples)
    before = torch.get_rng_state(), {name: value.clone() for name, value in small.state_dict().items()}
    estimate = tracer.usage("hessian", total_loss, 6).peak
    torch.testing.assert_close((torch.get_rng_state(), dict(small.state_dict())), before, rtol=0, atol=0)

    hessian = Hessian(Objective(small, total_loss, [[torch.cat([part] * 3) for part in batch]]))
    vector = torch.ones(hessian.shape[0])
    hessian @ vector
    assert estimate == pytest.approx(allocated_at_most(lambda: hessian @ vector), rel=0.25)


def paper_example(config):
    task, data = config["task"], config["data"]
    if task["name"] == "classify":
        return torch.zeros(1, 28, 28), torch.tensor(0)
    side = data.get("resolution", 64)  # the study's cutouts have that side too
    if task["name"] == "super_resolve":
        return torch.zeros(3 * task["frames"], *[side // task["factor"]] * 3), torch.zeros(3, *[side] * 3)
    return torch.zeros(2 * task.get("frames", 1), side, side), torch.zeros(
        data["train_rollout"], 2, side, side
    )


@pytest.fixture(scope="module")
def sized():
    """Several experiments have the same sizes."""
    return set()


@pytest.mark.filterwarnings("ignore:model.parameters is", "ignore:callbacks.hessian measures batch norm")
@pytest.mark.parametrize("experiment", [*choices()["experiment"], "turbulence data=jhtdb"])
def test_every_model_fits_80_gb_at_the_papers_scale_with_its_default_probes(gpu, sized, experiment):
    config = resolve_config([*f"experiment={experiment}".split(), "scale=paper"])
    example, config["model"]["width"] = paper_example(config), 1  # the budget overrules it
    sizes = [config[key] for key in ("model", "task", "batch_size", "callbacks")]
    if (key := json.dumps([sizes, [part.shape for part in example]])) in sized:
        return
    gpu(80e9)
    for name in ["group"] if "jhtdb" in experiment else MODELS:  # it is the largest by far on these sizes
        task = task_of(with_model(config, name))
        plans = plan_probes(config["callbacks"], task)
        budget = MemoryBudget(PassTracer(task, pair_of([example] * 2), GPU, torch.float32), 10**6)
        assert 0 < config["batch_size"] * budget.tracer.usage("gradient", total_loss, 1).peak < 72e9, name
        reasons = find_oversized(plans, budget)
        assert set(reasons) <= {"hessian.check_derivatives"}, name
        assert not reasons or budget.estimate(plans[0], plans[1:], with_check=True) < 80e9, name
    sized.add(key)


def test_the_cache_key_reaches_training_and_measuring_and_changes_no_value(tmp_path, monkeypatch):
    limits, build = [], Objective.__init__

    def recorded(self, *arguments, **options):
        build(self, *arguments, **options)
        limits.append(self.cache_bytes)

    usual = train(configured(tmp_path / "usual", {"trainer.max_steps": 2}))
    monkeypatch.setattr(Objective, "__init__", recorded)
    config = configured(tmp_path / "none", {"trainer.max_steps": 2, "callbacks.cache_bytes": 0})
    saved, in_training = find_checkpoints(train(config) / "checkpoints" / "last.ckpt"), len(limits)
    measure(saved, config | {"run_dir": str(tmp_path / "again")}, trust=True)
    assert 0 < in_training < len(limits) and set(limits) == {0}
    found = [load_runs(run).query("metric == 'hessian/eig_1'")["value"] for run in (usual, tmp_path / "none")]
    assert len(found[0]) and list(found[0]) == list(found[1])


def test_a_raised_cache_is_given_up_before_any_example(task, gpu):
    gpu(3e9)
    wide = task("model.width=64", "callbacks.examples=512", "callbacks.cache_bytes=6000000000")
    budget = MemoryBudget(PassTracer(wide, pair_of(frames(64)), GPU, torch.float32), 10_000)
    reasons = find_oversized(plan_probes(wide.config["callbacks"], wide), budget)
    assert advised(reasons["hessian"]) == [f"callbacks.cache_bytes={2**30}"]


def test_a_precision_too_low_for_winograd_is_refused_before_the_folder_is_made(tmp_path):
    config = resolve_config(["experiment=quick", "model.winograd=true", "trainer.precision=bf16-mixed"])
    with pytest.raises(InputError, match="rounds too much"):
        train(config | {"run_dir": str(tmp_path / "run"), "data_dir": str(tmp_path / "data")})
    assert not (tmp_path / "run").exists()
