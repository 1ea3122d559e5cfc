"""`optimizer._target_` and `scheduler._target_`, against plain loops."""

import signal
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from equidyn import InputError, load_model, load_runs
from equidyn.config.compose import resolve_config
from equidyn.config.targets import check_trusted
from equidyn.training import check, train

from .attempts import STEP, assert_same_run, at_batch, checkpoint, configured, noise, send, trap
from .parts import limit_memory, task_of

SCHEDULERS = "torch.optim.lr_scheduler"
NO_PROBES = {f"callbacks.{name}.enabled": False for name in ("hessian", "gradient_noise", "norms")}
PLAIN = NO_PROBES | {  # nothing random but the order
    "model.norm": "none",
    "model.dropout": 0.0,
    "data.jitter": 0.0,
    "trainer.accumulate_grad_batches": 1,
    "trainer.max_steps": 7,
    "trainer.log_every_n_steps": 1,
    "optimizer.schedule": "constant",
    "optimizer.lr": 0.05,
}


class Forgetful(torch.optim.Optimizer):
    """As people write them: it takes no closure, and counts its steps outside its state."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for p in self.param_groups[0]["params"]:
            p -= self.param_groups[0]["lr"] / self.count * p.grad


class Averaging(torch.optim.Optimizer):
    """Schedule-free SGD (Defazio et al. 2024): gradients at y = 0.9 x + 0.1 z, evaluation at the mean x."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "k": 0, "is_training": False})

    @torch.no_grad()
    def _move(self, is_training, weight):
        if (group := self.param_groups[0])["is_training"] != is_training:
            for p, state in self.state.items():
                p.lerp_(state["z"], weight)
        group["is_training"] = is_training

    def train(self):
        self._move(True, 0.1)

    def eval(self):
        self._move(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        group = self.param_groups[0]
        assert group["is_training"]
        group["k"] += 1
        for p in group["params"]:
            z = self.state[p].setdefault("z", p.clone())
            p.lerp_(z, 1 / group["k"]).add_(p.grad, alpha=group["lr"] * (0.9 * (1 - 1 / group["k"]) - 1))
            z.sub_(p.grad, alpha=group["lr"])


class Unloadable(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"history": np.zeros(2)}


class Hungry(torch.optim.SGD):
    def step(self, closure):
        self.state[self.param_groups[0]["params"][0]]["all"] = torch.zeros(()).expand(2**20)
        return super().step(closure)


def plain_loop(config, step, tmp_path):
    """The task after the run's batches, each passed to `step(closure)`, and the loss before each."""
    torch.manual_seed(config["seed"])
    task, splits, losses = task_of(config), noise(tmp_path, jitter=0.0), []
    task.adapt_to(splits)
    loader = DataLoader(splits.train, 4, shuffle=True, generator=torch.Generator().manual_seed(0))
    take_step = step(list(task.parameters()))
    for _, batch in zip(range(5), loader, strict=True):  # one epoch

        def closure(batch=batch):
            task.zero_grad()
            (loss := task.training_scores(batch)["loss"]).backward()
            return loss

        losses.append(closure().item())
        take_step(closure)
    return task, losses


def averaging_then_eval(parameters):
    (optimizer := Averaging(parameters, 0.05)).train()

    def step(closure):
        optimizer.step(closure)
        if optimizer.param_groups[0]["k"] == 5:
            optimizer.eval()

    return step


def values(folder, metric):
    return load_runs(folder).query("metric == @metric")["value"].tolist()


@pytest.mark.filterwarnings("ignore:.*steps differently after load_state_dict")
@pytest.mark.parametrize(
    ("settings", "step"),
    [
        (
            {"_target_": "torch.optim.LBFGS", "max_iter": 3, "line_search_fn": "strong_wolfe"},
            lambda weights: torch.optim.LBFGS(weights, 0.05, 3, line_search_fn="strong_wolfe").step,
        ),
        (
            {"_target_": f"{__name__}.Forgetful"},
            lambda weights: lambda _, optimizer=Forgetful(weights, 0.05): optimizer.step(),  # noqa: B008
        ),
        ({"_target_": f"{__name__}.Averaging"}, averaging_then_eval),
    ],
    ids=["closure", "no closure", "schedule-free"],
)
def test_a_class_trains_as_in_a_plain_loop(settings, step, tmp_path):
    changes = {f"optimizer.{key}": value for key, value in settings.items()} | {"trainer.max_steps": 5}
    folder = train(config := configured(tmp_path / "run", PLAIN | changes))
    task, losses = plain_loop(config, step, tmp_path)
    torch.testing.assert_close(load_model(folder).state_dict(), task.network.state_dict(), rtol=0, atol=0)
    assert values(folder, "train/loss") == pytest.approx(losses, rel=1e-12)
    splits = noise(tmp_path)
    for name in ("val", "test"):
        loss = task.training_scores(next(iter(DataLoader(getattr(splits, name), 9))))["loss"]
        assert values(folder, f"{name}/loss")[-1] == pytest.approx(loss.item(), rel=1e-6)


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer._target_": f"{__name__}.Averaging", "model.norm": "none"},
        {
            "optimizer._target_": "torch.optim.LBFGS",
            "optimizer.max_iter": 2,
            "trainer.accumulate_grad_batches": 1,
        },
        {
            "optimizer.name": "muon",
            "scheduler": {"_target_": f"{SCHEDULERS}.ReduceLROnPlateau", "patience": 0, "threshold": 0.9},
        },
    ],
    ids=["schedule-free", "closure", "muon on a plateau"],
)
def test_a_class_resumes_exactly(changes, tmp_path):
    changes = NO_PROBES | {"trainer.max_steps": 6} | changes
    unbroken, config = (
        train(configured(tmp_path / "unbroken", changes)),
        configured(tmp_path / "run", changes),
    )
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        trap(STEP, send(signal.SIGTERM), at_batch(4), patch.setattr)
        train(config)
    assert_same_run(train(config), unbroken)
    if "scheduler" in changes:  # step 0 does not count, and the first validation sets the best
        assert values(unbroken, "scheduler/lr") == pytest.approx([3e-3, 3e-3, 3e-4, 3e-5, 3e-6])


def doubling(step):
    return 2**step


WARM_UP = {
    "_target_": f"{SCHEDULERS}.SequentialLR",
    "milestones": [2],
    "schedulers": [
        {"_target_": f"{SCHEDULERS}.ConstantLR", "factor": 0.1},
        {"_target_": f"{SCHEDULERS}.LambdaLR", "lr_lambda": {"_target_": f"{__name__}.doubling"}},
    ],
}


@pytest.mark.parametrize(
    ("scheduler", "factors"),
    [
        (WARM_UP, [0.1, 0.1, 1, 2, 4]),
        ({"_target_": f"{SCHEDULERS}.ExponentialLR", "gamma": 0.5, "interval": "epoch"}, [1, 1, 1, 0.5, 0.5]),
    ],
)
def test_a_scheduler_steps_with_the_optimiser_or_the_epochs(scheduler, factors, tmp_path):
    changes = {"scheduler": scheduler, "checkpoint_every_n_steps": 1, "trainer.max_steps": 4}
    folder = train(configured(tmp_path, NO_PROBES | changes))  # an epoch has 5 batches and 3 steps
    rates = [
        checkpoint(folder, f"step_{n}")["optimizer_states"][0]["param_groups"][0]["lr"] for n in range(5)
    ]
    assert rates == pytest.approx([3e-3 * factor for factor in factors])


LBFGS = {"optimizer._target_": "torch.optim.LBFGS", "optimizer.max_iter": 2}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (LBFGS, "only the last of the accumulated batches"),
        (LBFGS | {"trainer.accumulate_grad_batches": 1, "trainer.devices": 2}, "Use one device"),
        (LBFGS | {"optimizer.weight_decay": 0.1}, "has no argument weight_decay"),
        (LBFGS | {"optimizer.history_size": 10**12}, "The state of torch.optim.LBFGS counts too"),
        (LBFGS | {"optimizer.max_itr": 1}, "Did you mean 'max_iter'"),
        ({"optimizer._target_": "torch.optim.NAdam", "optimizer.momentum": 0.5}, "Set optimizer.betas"),
        ({"optimizer._target_": "torch.optim.Muon"}, "set optimizer.name=muon"),
        ({"optimizer._target_": "torch.optim.SparseAdam"}, "fails in a trial"),
        ({"optimizer._target_": "torch.nn.ParameterList"}, "Name a torch.optim.Optimizer"),
        ({"optimizer._target_": f"{__name__}.Unloadable"}, "could not be loaded"),
        ({"optimizer.name": "custom"}, "Name it with optimizer._target_"),
        ({"optimizer.eps": 1e-3}, "not read without optimizer._target_"),
        ({"scheduler": {"interval": "epoch"}}, "not read without scheduler._target_"),
        ({"scheduler": {"_target_": f"{SCHEDULERS}.StepLR"}}, "step_size"),
        ({"scheduler": WARM_UP, "optimizer.warmup_steps": 2}, "sets every rate"),
        ({"scheduler": WARM_UP | {"monitor": "val/accuracy"}}, "has no val/accuracy"),
    ],
)
def test_what_would_fail_or_be_wrong_is_refused_up_front(changes, message):
    with pytest.raises(InputError, match=message):
        check(configured(None, NO_PROBES | changes))


def test_a_scheduler_that_ends_before_the_run_is_refused(tmp_path):
    scheduler = {"_target_": f"{SCHEDULERS}.OneCycleLR", "max_lr": 0.1, "total_steps": 8}
    with pytest.raises(InputError, match=r"Set scheduler\.total_steps=9"):
        train(configured(tmp_path / "run", NO_PROBES | {"scheduler": scheduler}))
    assert not (tmp_path / "run").exists()


def test_state_that_a_checkpoint_would_miss_is_warned_of():
    with pytest.warns(UserWarning, match="steps differently after load_state_dict"):
        check(configured(None, NO_PROBES | {"optimizer._target_": f"{__name__}.Forgetful"}))


def test_the_size_check_counts_the_state_that_the_trial_finds(monkeypatch):
    limit_memory(2**21, monkeypatch.setattr)
    check(configured(None, NO_PROBES | {"optimizer._target_": "torch.optim.SGD"}))
    with pytest.raises(InputError, match="Hungry counts too"):
        check(configured(None, NO_PROBES | {"optimizer._target_": f"{__name__}.Hungry"}))


def test_the_config_names_no_default_that_a_class_replaces():
    with warnings.catch_warnings(action="error"):
        config = resolve_config([f"optimizer._target_={__name__}.Averaging"])
        assert (config["optimizer"]["name"], config["optimizer"]["schedule"]) == ("custom", "constant")
        config = resolve_config([f"scheduler._target_={SCHEDULERS}.StepLR", "scheduler.step_size=2"])
        assert (config["optimizer"]["name"], config["optimizer"]["schedule"]) == ("adam", "custom")
        resolve_config(["optimizer._target_=torch.optim.LBFGS", "optimizer.lr=0.003"])
    with pytest.warns(UserWarning, match=r"optimizer\.lr=0\.003 in place of its default 1"):
        resolve_config(["optimizer._target_=torch.optim.LBFGS"])
    with pytest.raises(InputError, match="Set only one"):
        resolve_config(["optimizer._target_=torch.optim.RMSprop", "optimizer.name=sgd"])


@pytest.mark.parametrize(
    ("config", "needs_trust"),
    [
        ({"optimizer": {"_target_": "torch.optim.LBFGS"}, "scheduler": WARM_UP["schedulers"][0]}, False),
        ({"optimizer": {"_target_": "equidyn.Muon"}}, False),
        ({"scheduler": WARM_UP}, True),  # for its function
        ({"optimizer": {"_target_": "theirs.Lion"}}, True),
        ({"scheduler": {"_target_": f"{SCHEDULERS}.Counter"}}, True),  # which torch only imports
        ({"data": {"_target_": "torch.optim.SGD"}}, True),
    ],
)
def test_only_torchs_and_our_optimisers_and_schedulers_need_no_trust(config, needs_trust):
    if needs_trust:
        with pytest.raises(InputError, match="add trust=true"):
            check_trusted(config, "config.yaml", trust=False)
    else:
        assert check_trusted(config, "config.yaml", trust=False) is None
