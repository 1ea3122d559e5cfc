import copy
import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import nn, optim

from equidyn import InputError, Monitor, Objective, probes

OPTIMIZERS = {
    "plain": partial(optim.SGD, dampening=0.5),  # which has no effect without momentum
    "momentum": partial(optim.SGD, momentum=0.9),
    "dampened": partial(optim.SGD, momentum=0.5, dampening=0.3),
    "nesterov": partial(optim.SGD, momentum=0.8, nesterov=True),
    # These second moments hardly move after the first step, which freezes the preconditioner.
    "adam": partial(optim.Adam, betas=(0.6, 1 - 1e-12)),
    "amsgrad": partial(optim.Adam, betas=(0.6, 1 - 1e-12), amsgrad=True),
    "adamw": partial(optim.AdamW, betas=(0.6, 1 - 1e-12)),
    "rmsprop": partial(optim.RMSprop, alpha=1 - 1e-12),
    "centered": partial(optim.RMSprop, alpha=1 - 1e-12, momentum=0.5, centered=True),
}


def stability(model, loss_fn, batches, optimizer):
    return probes.Stability(tol=1e-9)(Objective(model, loss_fn, batches, optimizer=optimizer))


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_ratio_of_one_is_where_the_real_optimiser_starts_to_diverge(make):
    root = torch.randn(5, 5, dtype=torch.float64)
    model = nn.ParameterList([torch.zeros(size, dtype=torch.float64) for size in (2, 2, 1)])
    groups = [{"params": [model[0]], "lr": 0.1, "weight_decay": 2.0}, {"params": [model[1]], "lr": 0.3}]
    optimizer = make(groups, weight_decay=0.5)  # the last parameter is not trained
    if optimizer.defaults.get("momentum"):
        optimizer.param_groups[1]["momentum"] = 0.2
    for parameter in model:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for state in optimizer.state.values():
        for name in state.keys() & {"exp_avg_sq", "max_exp_avg_sq", "square_avg"}:
            state[name].uniform_(0.5, 2)
        if "max_exp_avg_sq" in state:
            state["exp_avg_sq"] /= 10
        if "grad_avg" in state:
            state["grad_avg"].fill_(0.5)
        if "step" in state:
            state["step"] = torch.tensor(1e11, dtype=torch.float64)

    def loss_at(scale):
        return lambda model, _: scale * (root @ torch.cat(list(model))).square().sum()

    def grows(scale):
        own_model, own_optimizer = copy.deepcopy((model, optimizer))
        own_model[0].data.fill_(1e-9)
        for _ in range(150):
            own_optimizer.zero_grad()
            loss_at(scale)(own_model, None).backward()
            own_optimizer.step()
        return own_model[0].norm() + own_model[1].norm() > 1e-9

    low, high = 0.0, 1.0
    ratios = [
        stability(model, loss_at(s), [torch.ones(1)], optimizer)["stability/ratio"] for s in (low, high)
    ]
    for _ in range(6):  # weight decay keeps the ratio from being proportional, so use secants
        if abs(ratios[1] - 1) > 1e-6:
            low, high = high, high + (1 - ratios[1]) * (high - low) / (ratios[1] - ratios[0])
            ratios = ratios[1], stability(model, loss_at(high), [torch.ones(1)], optimizer)["stability/ratio"]
    assert (grows(0.98 * high), grows(1.02 * high)) == (False, True)


def test_adams_eigenvalue_is_that_of_the_matrix_that_its_step_implies(mlp, mse, examples, split, flat_loss):
    optimizer = optim.Adam(mlp.parameters(), lr=0.01, weight_decay=0.1)
    at_start = stability(mlp, mse, [examples], optimizer)
    assert (at_start["stability/eig"], at_start["stability/threshold"]) == (None, pytest.approx(3800))
    assert not optimizer.state
    for _ in range(3):
        before = flat_loss(mlp, mse, examples)[1]
        optimizer.zero_grad()
        mse(mlp, examples).backward()
        optimizer.step()
    loss, after = flat_loss(mlp, mse, examples)
    momentum = torch.cat([optimizer.state[p]["exp_avg"].flatten() for p in mlp.parameters()])
    inverse = (before - after) / (0.01 * momentum)
    dense = inverse[:, None] * (torch.autograd.functional.hessian(loss, after) + 0.1 * torch.eye(32).double())
    metrics = stability(mlp, mse, split(examples, [20, 4]), LightningOptimizer(optimizer))
    assert metrics["stability/eig"] == pytest.approx(torch.linalg.eigvals(dense).real.max().item(), rel=1e-7)
    assert metrics["stability/ratio"] == pytest.approx(metrics["stability/eig"] / 3800)
    assert metrics.keys() == at_start.keys()


def test_under_plain_sgd_it_is_the_top_eigenvalue_and_its_error(mlp, mse, examples, split):
    objective = Objective(mlp, mse, split(examples, 6), optimizer=optim.SGD(mlp.parameters(), lr=0.5))
    metrics, plain = probes.Stability(tol=1e-9)(objective), probes.HessianSpectrum(1, tol=1e-9)(objective)
    for end in ("", "_stderr"):
        assert metrics[f"stability/eig{end}"] == pytest.approx(plain[f"hessian/eig_1{end}"])
    assert (metrics["stability/threshold"], metrics["stability/converged"]) == (4, 1)
    objective.optimizer.param_groups[0]["lr"] = 0.0  # as at the start of a warm-up
    assert probes.Stability()(objective)["stability/threshold"] is None


def test_an_optimiser_whose_rule_is_unknown_is_refused(mlp, mse, examples):
    class Layerwise(optim.SGD):
        def step(self): ...

    refusals = {
        "Pass Objective": None,
        "Adagrad is not known": optim.Adagrad(mlp.parameters()),
        "Layerwise is not known": Layerwise(mlp.parameters()),
        "maximize": optim.SGD(mlp.parameters(), maximize=True),
        "none of the measured": optim.SGD(nn.Linear(1, 1).parameters()),
    }
    for message, optimizer in refusals.items():
        with pytest.raises(InputError, match=message):
            stability(mlp, mse, [examples], optimizer)


@pytest.mark.parametrize("make", [optim.Adagrad, lambda parameters: None])
def test_a_monitor_warns_of_an_unknown_optimiser_once_before_training_and_gives_nulls(
    mlp, mse, examples, make
):
    objective = Objective(mlp, mse, [examples], optimizer=make(mlp.parameters()))
    monitor = Monitor(objective, [probes.Stability()], at_steps=[2, 3])
    with pytest.warns(UserWarning, match="Stability gives no values.*UpdateCurvature") as caught:
        assert monitor.step(0) == {}
    with warnings.catch_warnings(record=True) as later:
        warnings.simplefilter("always")
        found = [monitor.step(step) for step in (1, 2, 3)]
    assert (len(caught), later) == (1, [])
    names = stability(mlp, mse, [examples], optim.SGD(mlp.parameters()))
    assert found == [{}, dict.fromkeys(names), dict.fromkeys(names)]


def test_a_users_preconditioner_gives_the_eigenvalue_of_the_dense_matrix(
    mlp, mse, examples, split, flat_loss
):
    first, bias, second, _ = parameters = list(mlp.parameters())
    rows = torch.rand(len(second), 1).double() + 0.5
    left, right = (r @ r.T + torch.eye(len(r)) for r in (torch.randn(n, n).double() for n in first.shape))
    blocks = {first: lambda g: left @ g @ right, bias: 4.0, second: rows}  # the last one is left out
    inverse = torch.block_diag(
        torch.kron(left @ left, right @ right),
        torch.eye(len(bias)) / 4,
        (1 / rows).expand_as(second).flatten().diag(),
        torch.zeros(len(parameters[3]), len(parameters[3])),
    )
    top = torch.linalg.eigvals(inverse @ torch.autograd.functional.hessian(*flat_loss(mlp, mse, examples)))
    objective = Objective(mlp, mse, split(examples, 6), optimizer=optim.Adagrad(parameters, lr=0.1))

    def measure(**settings):
        return probes.Stability(tol=1e-9, preconditioner=lambda _, p: blocks.get(p), **settings)(objective)

    metrics = measure(threshold=lambda optimizer: 2 / optimizer.defaults["lr"])
    assert metrics["stability/eig"] == pytest.approx(top.real.max().item(), rel=1e-7)
    assert metrics["stability/ratio"] == pytest.approx(metrics["stability/eig"] / 20)
    assert metrics["stability/eig_stderr"] > 0
    assert measure(threshold=20) == pytest.approx(metrics)
    assert measure() == pytest.approx(metrics | {"stability/threshold": None, "stability/ratio": None})
    blocks.clear()
    assert measure(threshold=20)["stability/eig"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preconditioner": 1.0}, "Pass a function"),
        ({"threshold": 2.0}, "belongs to a preconditioner"),
        ({"preconditioner": lambda _, p: 1, "threshold": -1}, "threshold is -1"),
        ({"preconditioner": lambda _, p: 1, "threshold": lambda _: 0}, "threshold gave 0"),
        ({"preconditioner": lambda _, p: torch.zeros_like(p)}, "not positive for 0.weight"),
        ({"preconditioner": lambda _, p: torch.ones(p.shape[-1])}, "gave the shape"),
        ({"preconditioner": lambda _, p: torch.flatten}, "must return a tensor of the shape"),
    ],
)
def test_a_bad_preconditioner_is_refused(mlp, mse, examples, settings, message):
    with pytest.raises(InputError, match=message):
        probes.Stability(**settings)(Objective(mlp, mse, [examples]))
