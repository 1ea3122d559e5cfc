import copy
import io
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from equidyn import InputError, Monitor, Objective, probes
from equidyn.probes.uncertainty import ratio_stderr, student_quantile

NULLS = dict.fromkeys(f"update/{name}" for name in ("curvature", "slope", "ratio"))


def values(metrics):
    return {name: metrics[name] for name in NULLS}


def flat(model):
    return parameters_to_vector(model.parameters()).detach()


def watch(objective, **settings):
    monitor = Monitor(objective, [probes.UpdateCurvature(**settings)], every_n_steps=1)
    assert set(monitor.step(0).values()) == {None}
    return monitor


def descend(model, loss_fn, batch, *optimizers):
    model.zero_grad()
    loss_fn(model, batch).backward()
    for optimizer in optimizers:
        optimizer.step()


def expected(slope, curvature, step):
    """From g^T d and d^T H d."""
    norm = step.norm().item()
    ratio = curvature / (-2 * slope) if slope < 0 else None
    return dict(zip(NULLS, (curvature / norm**2, slope / norm, ratio), strict=True))


@pytest.fixture
def exact(flat_loss):
    """The metrics by autograd in float64, for the step from the model `before` to the model `after`."""

    def exact(before, after, loss_fn, batch):
        wide = [part.double() if part.is_floating_point() else part for part in batch]
        loss, start = flat_loss(copy.deepcopy(before).double(), loss_fn, wide)
        step, t = flat(after).double() - start, torch.zeros((), dtype=torch.float64, requires_grad=True)
        (slope,) = torch.autograd.grad(loss(start + t * step), t, create_graph=True)
        return expected(slope.item(), torch.autograd.grad(slope, t)[0].item(), step)

    return exact


def quadratic(hessian, dtype=torch.float64):
    model = nn.ParameterList([torch.randn(2, 2, dtype=dtype), torch.randn(2, dtype=dtype)])

    def loss_fn(model, _):
        weights = parameters_to_vector(model.parameters())
        return weights @ hessian.to(weights) @ weights / 2

    return model, loss_fn


@given(st.integers(0, 10**6), st.floats(-7, 1))
def test_any_step_on_any_quadratic_matches_the_closed_form(seed, exponent):
    torch.manual_seed(seed)
    hessian = torch.randn(6, 6, dtype=torch.float64)
    hessian = hessian + hessian.T
    model, loss_fn = quadratic(hessian)
    monitor, start = watch(Objective(model, loss_fn, [torch.ones(1)])), flat(model)
    for parameter in model:
        parameter.data += 10**exponent * torch.randn_like(parameter)
    step, metrics = flat(model) - start, monitor.step(1)
    closed = expected((start @ hessian @ step).item(), (step @ hessian @ step).item(), step)
    assert values(metrics) == {name: value and pytest.approx(value) for name, value in closed.items()}
    assert metrics["update/norm"] == pytest.approx(step.norm().item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("rate", "ratio"), [(1 / 4, 0.5), (2 / 4, 1), (3 / 4, 1.5)])
def test_gradient_descent_has_a_ratio_of_one_at_two_over_the_curvature(rate, ratio, dtype):
    model, loss_fn = quadratic(4 * torch.eye(6), dtype)
    monitor = watch(Objective(model, loss_fn, [torch.ones(1)]))
    descend(model, loss_fn, None, optim.SGD(model.parameters(), rate))
    metrics = monitor.step(1)
    assert (metrics["update/curvature"], metrics["update/ratio"]) == pytest.approx((4, ratio), rel=5e-3)


def muon_and_adam(model):
    matrices, others = ([p for p in model.parameters() if (p.ndim == 2) == kind] for kind in (True, False))
    return [optim.Muon(matrices, 0.02), optim.AdamW(others, 0.01)]


@pytest.mark.parametrize("make", [muon_and_adam, lambda model: [optim.SGD(model.parameters(), 1e-4, 0.9)]])
def test_a_float32_transformer_matches_autograd_in_float64(exact, split, make):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(24, 3))
    examples = torch.randn(12, 3, 8), torch.randint(3, (12,))

    def loss_fn(model, batch):
        return cross_entropy(model(batch[0]), batch[1])

    monitor, optimizers = watch(Objective(model, loss_fn, split(examples, [8, 4]))), make(model)
    for step in range(1, 4):
        before = copy.deepcopy(model)
        descend(model, loss_fn, examples, *optimizers)
        after, metrics = flat(model), monitor.step(step)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            assert values(metrics) == pytest.approx(exact(before, model, loss_fn, examples), rel=0.01)
        assert torch.equal(flat(model), after)


def one_step(model, loss_fn, batches, rate=0.1, **settings):
    objective, before = Objective(model, loss_fn, batches), copy.deepcopy(model)
    monitor = watch(objective, **settings)
    descend(model, loss_fn, batches[0], optim.SGD(model.parameters(), rate))
    return monitor.step(1), before, objective


def test_it_takes_four_forward_passes_and_no_derivative(mlp, mse, examples):
    objective = Objective(mlp, lambda model, batch: mse(model, batch).detach(), [examples])
    monitor = watch(objective)
    descend(mlp, mse, examples, optim.SGD(mlp.parameters(), 0.1))
    assert monitor.step(1)["update/ratio"] > 0
    assert objective.passes == pytest.approx(4 * 24 / 3)


def test_a_slope_that_is_small_beside_the_third_derivative_is_right():
    model = nn.ParameterList([torch.zeros(1, dtype=torch.float64)])
    metrics, *_ = one_step(model, lambda m, _: 1e-4 * m[0] + m[0] ** 2 + 10 * m[0] ** 3, [torch.ones(1)], 1.0)
    assert values(metrics) == pytest.approx(dict(zip(NULLS, (2, -1e-4, 1), strict=True)))


def test_what_float32_would_round_away_is_measured_in_float64(mlp, mse, examples, exact):
    batch = [part.float() for part in examples]
    metrics, before, _ = one_step(mlp.float(), lambda model, batch: mse(model, batch) + 1000, [batch])
    assert values(metrics) == pytest.approx(exact(before, mlp, mse, batch), rel=1e-3)


def test_without_float64_it_is_left_out_with_the_reason(mlp, mse, examples):
    def loss_fn(model, batch):
        if (loss := mse(model, batch)).dtype == torch.float64:
            raise TypeError("This device has no float64")
        return loss + 10

    with pytest.warns(UserWarning, match="has no float64. Raise distance"):
        metrics, *_ = one_step(mlp.float(), loss_fn, [[part.float() for part in examples]])
    assert metrics["update/slope"] < 0 and metrics["update/curvature"] is metrics["update/ratio"] is None


def test_a_kink_counts_as_curvature_only_within_the_distance():
    def measure(distance):
        model = nn.ParameterList([torch.full((1,), 0.002, dtype=torch.float64)])
        metrics, *_ = one_step(
            model, lambda m, _: m[0].relu() + m[0] ** 2, [torch.ones(1)], distance=distance
        )
        return metrics["update/curvature"]

    assert measure(0.001) == pytest.approx(2)
    assert measure(0.01) == pytest.approx(2 + 4 / 3 * 0.005 / 0.01**2)


def test_an_uphill_step_has_no_ratio_and_a_skipped_one_only_a_norm(mlp, mse, examples):
    monitor = watch(Objective(mlp, mse, [examples]))
    descend(mlp, mse, examples, optim.SGD(mlp.parameters(), 0.1, maximize=True))
    uphill = monitor.step(1)
    assert uphill["update/slope"] > 0 < uphill["update/curvature"] and uphill["update/ratio"] is None

    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(mse(mlp, examples) * math.inf).backward()
    scaler.step(optim.SGD(mlp.parameters(), 0.1))
    assert monitor.step(2) == dict.fromkeys(uphill) | {"update/norm": 0}


def test_a_step_that_was_not_seen_gives_nulls_and_the_reason(mlp, mse, examples):
    optimizer = optim.SGD(mlp.parameters(), 0.1)
    objective = Objective(mlp, mse, [examples], optimizer=optimizer)
    with pytest.warns(UserWarning, match="needs the weights before the step"):
        assert set(probes.UpdateCurvature()(objective).values()) == {None}
    monitor = watch(objective)

    def after(step):
        descend(mlp, mse, examples, optimizer)
        return values(monitor.step(step))

    with pytest.warns(UserWarning, match="missed steps"):
        assert after(2) == NULLS
    mlp[0].bias.requires_grad_(False)
    with pytest.warns(UserWarning, match="trainable parameters changed"):
        assert after(3) == NULLS
    assert None not in after(4).values()
    optimizer.param_groups[0]["train_mode"] = False  # as schedulefree's eval() leaves it
    with pytest.warns(UserWarning, match="schedule-free optimiser was in eval mode"):
        assert after(5) == NULLS


def test_a_step_is_measured_as_it_was_seen_after_a_swap_of_the_weights_and_a_resume(
    mlp, mse, examples, exact
):
    make = partial(Monitor, Objective(mlp, mse, [examples]), every_n_steps=5)
    monitor, before = make([probes.UpdateCurvature()]), copy.deepcopy(mlp)
    monitor.step(0)
    descend(mlp, mse, examples, optim.SGD(mlp.parameters(), 0.1))
    assert monitor.step(1) == {}
    wanted = exact(before, mlp, mse, examples)
    torch.save(monitor.state_dict(), saved := io.BytesIO())
    mlp[0].weight.data /= 2  # as an average that is swapped in for validation
    resumed = make([probes.UpdateCurvature()])
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    metrics = monitor.step(1, last=True)
    assert values(metrics) == pytest.approx(wanted, rel=1e-4)
    assert resumed.step(1, last=True) == metrics


def test_the_standard_errors_are_those_of_the_batches_own_values(mlp, mse, examples, split, exact):
    batches = split(examples, 3)
    objective, before = Objective(mlp, mse, batches), copy.deepcopy(mlp)
    monitor = watch(objective)
    descend(mlp, mse, examples, optim.SGD(mlp.parameters(), 0.1))
    metrics = monitor.step(1)
    own = {n: torch.tensor([exact(before, mlp, mse, b)[n] for b in batches]) for n in list(NULLS)[:2]}
    for name, found in own.items():
        error = found.std().item() / math.sqrt(8) * student_quantile(7) / 2
        assert metrics[f"{name}_stderr"] == pytest.approx(error, rel=1e-3)

    # At the farther end of Fieller's interval, a t-test just rejects that ratio.
    def t_statistic(ratio):
        gaps = metrics["update/norm"] * own["update/curvature"] + 2 * ratio * own["update/slope"]
        return abs(gaps.mean() / gaps.std() * math.sqrt(8)).item()

    ends = [metrics["update/ratio"] + side * 2 * metrics["update/ratio_stderr"] for side in (-1, 1)]
    assert min(map(t_statistic, ends)) == pytest.approx(student_quantile(7), rel=1e-3)
    assert ratio_stderr(objective, [1.0] * 8, [1.0, -0.9] * 4) is None


def test_a_bad_distance_is_refused():
    with pytest.raises(InputError, match="distance is 0"):
        probes.UpdateCurvature(distance=0)


def test_a_budget_does_not_cost_the_first_points(mlp, mse, examples):
    objective, optimizer = Objective(mlp, mse, [examples]), optim.SGD(mlp.parameters(), 0.1)
    monitor = Monitor(objective, [probes.UpdateCurvature()], every_n_steps=2, budget=100, total_steps=60)
    monitor.step(0)
    measured = []
    for step in range(1, 5):
        descend(mlp, mse, examples, optimizer)
        measured += [step] if monitor.step(step) else []
    assert measured == [2, 4]
