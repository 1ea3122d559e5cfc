import io
import statistics

import pytest
import torch
from torch import nn

from equidyn import InputError, Monitor, Objective, probes


class Quadratic(nn.Module):
    """The loss w^T A w / 2, whose matrix a test may change."""

    def __init__(self, matrix):
        super().__init__()
        self.weight, self.matrix = nn.Parameter(torch.ones(len(matrix), dtype=matrix.dtype)), matrix

    def objective(self):
        return Objective(self, lambda m, _: m.weight @ m.matrix @ m.weight / 2, [torch.zeros(1)])


def diagonal(*values):
    return torch.diag(torch.tensor([*values, *torch.linspace(-1, 1, 30).tolist()], dtype=torch.float64))


@pytest.fixture
def dense_top(flat_loss):
    def top(model, loss, batch):
        hessian = torch.autograd.functional.hessian(*flat_loss(model, loss, batch), vectorize=True)
        return torch.linalg.eigvalsh(hessian)[-1].item()

    return top


def descend(model, loss, batch, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()


def test_it_follows_the_dense_hessian_in_few_products(mlp, mse, examples, split, dense_top):
    objective, probe = Objective(mlp, mse, split(examples, 6)), probes.TrackedSpectrum(audits=False)
    optimizer, matvecs = torch.optim.Adam(mlp.parameters(), 3e-3), []
    for _ in range(20):
        metrics, truth = probe(objective), dense_top(mlp, mse, examples)
        assert metrics["tracked/eig_1"] == pytest.approx(truth, rel=5e-3)
        assert abs(metrics["tracked/eig_1"] - truth) <= metrics["tracked/eig_1_residual"] + 1e-12
        assert not any("audit" in name or "converged" in name for name in metrics)
        matvecs.append(metrics["tracked/matvecs"])
        descend(mlp, mse, examples, optimizer, 4)
    assert statistics.fmean(matvecs[1:]) <= 3
    solved = probes.HessianSpectrum(k=1, tol=1e-8)(objective)["hessian/eig_1_stderr"]
    assert probe(objective)["tracked/eig_1_stderr"] == pytest.approx(solved, rel=0.1)


def test_it_follows_a_transformer_with_dropout():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    batch = torch.randn(4, 5, 8), torch.randn(4, 5, 8)

    def loss(model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

    objective, probe = Objective(layer, loss, [batch]), probes.TrackedSpectrum(audits=False)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-3)
    for _ in range(5):
        solved = probes.HessianSpectrum(k=1, tol=1e-3)(objective)["hessian/eig_1"]
        assert probe(objective)["tracked/eig_1"] == pytest.approx(solved, rel=5e-3)
        descend(layer, loss, batch, optimizer, 3)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("bottom", [-0.5, -40.0])
def test_it_follows_a_turning_matrix_through_a_crossing(seed, bottom):
    generator = torch.Generator().manual_seed(seed)
    spin = torch.randn(33, 33, generator=generator, dtype=torch.float64)
    model = Quadratic(diagonal(1, 1, 1))
    objective, probe = model.objective(), probes.TrackedSpectrum(audits=False)
    for t in torch.linspace(0, 1, 25).tolist():
        turn, first, second = torch.matrix_exp((spin - spin.T) * t / 8), 10 - 4 * t, 5 + 6 * t
        model.matrix = turn @ diagonal(first, second, bottom) @ turn.T
        assert probe(objective)["tracked/eig_1"] == pytest.approx(max(first, second), rel=5e-3)


def test_it_follows_the_top_of_a_crowd_whose_members_take_turns():
    """So it is at the edge of stability. The matrix is diagonal, so no product leads to another member."""
    generator, model = torch.Generator().manual_seed(0), Quadratic(diagonal(*[1] * 8))
    objective, probe, errors = model.objective(), probes.TrackedSpectrum(audits=False), []
    for _ in range(60):
        crowd = 10 + 0.7 * torch.rand(8, generator=generator)
        model.matrix = diagonal(*crowd.tolist())
        errors.append(abs(probe(objective)["tracked/eig_1"] / crowd.max().item() - 1))
    assert statistics.fmean(error <= 5e-3 for error in errors) >= 0.95


@pytest.mark.parametrize("seed", range(6))
def test_after_a_jolt_it_finds_an_eigenvalue_that_rose_in_another_block(seed):
    model = Quadratic(diagonal(10, 5, 2))
    objective, probe = model.objective(), probes.TrackedSpectrum(audits=False, seed=seed)
    probe(objective)
    model.matrix = diagonal(10, 5, 15)
    model.matrix[0, 1] = model.matrix[1, 0] = 4
    metrics = probe(objective)
    assert metrics["tracked/eig_1"] == pytest.approx(15, rel=5e-3)
    assert metrics["tracked/matvecs"] <= 10


def test_a_lone_pair_is_searched_around_only_at_every_fourth_point():
    objective, probe = Quadratic(diagonal(10, 10, 3)).objective(), probes.TrackedSpectrum(audits=False)
    matvecs = [probe(objective)["tracked/matvecs"] for _ in range(9)][1:]
    assert [count > 2 for count in matvecs] == [True, False, False, False] * 2


def test_searches_resume_to_the_bit():
    objective = Quadratic(diagonal(10, 9.9, 9.8)).objective()
    probe, resumed = probes.TrackedSpectrum(audits=False), probes.TrackedSpectrum(audits=False)
    for _ in range(3):
        probe(objective)
    resumed.load_state_dict(probe.state_dict())
    points = [probe(objective) for _ in range(6)]
    assert [resumed(objective) for _ in range(6)] == points
    assert max(metrics["tracked/matvecs"] for metrics in points) > 2


@pytest.mark.parametrize("values", [[0.0, 0.0, 0.0], [-3.0, -1.0, -2.0], [2.0], [4.0, 4.0], [0.0, -1.0]])
def test_flat_negative_and_tiny_matrices(values):
    objective = Quadratic(torch.diag(torch.tensor(values))).objective()
    probe = probes.TrackedSpectrum(audits=False)
    assert [probe(objective)["tracked/eig_1"] for _ in range(3)] == pytest.approx([max(values)] * 3, abs=1e-5)


def test_an_audit_finds_an_eigenvalue_that_rose_from_elsewhere_and_restarts():
    model = Quadratic(diagonal(10, 8, 2))
    objective, probe = model.objective(), probes.TrackedSpectrum(audit_share=0)
    assert probe(objective)["tracked/audit"] == pytest.approx(10, rel=1e-3)
    model.matrix = diagonal(10, 8, 12.5)
    assert probe(objective)["tracked/eig_1"] == pytest.approx(10, rel=1e-3)
    with pytest.warns(UserWarning, match="tracked/eig_1 is 10, where a full solve gives 12.5"):
        audit = probe.finish(objective)
    assert audit["tracked/audit_error"] == pytest.approx(-0.2, rel=1e-2)
    assert probe.finish(objective) == {}
    assert probe(objective)["tracked/eig_1"] == pytest.approx(12.5, rel=1e-3)


def test_a_point_that_is_out_of_reach_is_a_full_solve():
    model = Quadratic(diagonal(10, 8, 2))
    objective, probe = model.objective(), probes.TrackedSpectrum(max_matvecs=3)
    probe(objective)
    other = torch.randn(33, 33, dtype=torch.float64)
    model.matrix = other + other.T
    metrics = probe(objective)
    assert metrics["tracked/eig_1"] == pytest.approx(torch.linalg.eigvalsh(model.matrix)[-1].item(), rel=1e-3)
    assert "tracked/audit_error" not in metrics


def test_the_audit_on_the_whole_set_gives_the_small_sets_bias(mlp, mse, examples, split, dense_top):
    batches = split(examples, 3)
    objective, probe = Objective(mlp, mse, batches), probes.TrackedSpectrum(examples=2)
    metrics = probe(objective) | probe.finish(objective)
    small, large = dense_top(mlp, mse, batches[0]), dense_top(mlp, mse, examples)
    assert metrics["tracked/eig_1"] == metrics["tracked/audit"] == pytest.approx(small, rel=1e-3)
    assert metrics["tracked/audit_large"] == pytest.approx(large, rel=3e-3)
    assert metrics["tracked/set_bias"] == pytest.approx(small / large, rel=3e-3)
    assert metrics["tracked/eig_1_stderr"] is None
    assert metrics["tracked/audit_large_stderr"] > 0


def test_preconditioned_it_follows_the_ratio_of_stability(mlp, mse, examples):
    optimizer = torch.optim.Adam(mlp.parameters(), 1e-2)
    objective = Objective(mlp, mse, [examples], optimizer=optimizer)
    both = [probes.TrackedSpectrum(), probes.TrackedSpectrum(preconditioned=True), probes.Stability(tol=1e-6)]
    monitor = Monitor(objective, both, every_n_steps=2)
    assert monitor.step(0)["tracked/stability_ratio"] is None
    for step in range(2, 30, 2):
        descend(mlp, mse, examples, optimizer, 2)
        metrics = monitor.step(step)
        assert metrics["tracked/stability_ratio"] == pytest.approx(metrics["stability/ratio"], rel=5e-3)
    assert metrics["tracked/stability_threshold"] == pytest.approx(38 / 1e-2)


def test_an_unknown_optimiser_gives_one_warning_and_nulls(mlp, mse, examples):
    objective = Objective(mlp, mse, [examples], optimizer=torch.optim.Adagrad(mlp.parameters()))
    monitor = Monitor(objective, [probes.TrackedSpectrum(preconditioned=True)], every_n_steps=1)
    with pytest.warns(UserWarning, match="UpdateCurvature") as caught:
        found = [monitor.step(step, last=step == 2) for step in range(3)]
    assert len(caught) == 1
    assert [metrics["tracked/stability_ratio"] for metrics in found] == [None] * 3


@pytest.mark.parametrize("scaled", [False, True])
def test_in_filter_coordinates_it_follows_the_filter_spectrum(mse, scaled):
    model = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 1, 3, padding=1)).double()
    batch = tuple(torch.randn(2, 4, 1, 6, 6, dtype=torch.float64))
    objective, optimizer = Objective(model, mse, [batch]), torch.optim.Adam(model.parameters(), 3e-3)
    name = "filter_scaled" if scaled else "filter"
    probe = probes.TrackedSpectrum(coordinates=name)
    for _ in range(4):
        solved = probes.FilterSpectrum(k=1, tol=1e-6, scaled=scaled)(objective)[f"{name}/eig_1"]
        assert probe(objective)[f"tracked_{name}/eig_1"] == pytest.approx(solved, rel=5e-3)
        descend(model, mse, batch, optimizer, 2)


def curve(mlp, mse, examples, split, steps, stop=None, **settings):
    """The metrics by step. At `stop`, a new monitor and probe go on from the saved state."""

    def new():
        probe = probes.TrackedSpectrum(examples=12, audit_share=0.5)
        return Monitor(Objective(mlp, mse, split(examples, 12)), [probe], **settings)

    weights = {name: value.clone() for name, value in mlp.state_dict().items()}
    monitor, optimizer, found = new(), torch.optim.SGD(mlp.parameters(), 0.01), {}
    for step in range(steps + 1):
        if metrics := monitor.step(step):
            found[step] = metrics
        if step == stop:
            torch.save(monitor.state_dict(), file := io.BytesIO())
            (monitor := new()).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        descend(mlp, mse, examples, optimizer, step < steps)
    found["end"] = monitor.step(steps, last=True)
    mlp.load_state_dict(weights)
    return found, monitor


def test_audits_come_at_both_ends_and_keep_to_their_share(mlp, mse, examples, split):
    found, _ = curve(mlp, mse, examples, split, 61, every_n_steps=1)
    between = [found[step] for step in range(1, 62)]
    assert {"tracked/audit", "tracked/audit_large"} & found[0].keys() == {"tracked/audit"}
    assert {"tracked/audit", "tracked/audit_large"} <= (found[61] | found["end"]).keys()
    assert sum("tracked/audit" in metrics for metrics in between) >= 2
    tracking = sum(metrics["tracked/matvecs"] for metrics in between)
    assert sum(metrics.get("tracked/audit_matvecs", 0) for metrics in between) <= 2 * 0.5 * tracking


def test_a_known_last_step_is_audited_at_once(mlp, mse, examples, split):
    found, _ = curve(mlp, mse, examples, split, 3, every_n_steps=1, total_steps=3)
    assert "tracked/set_bias" in found[3]
    assert found["end"] == {}


@pytest.mark.parametrize("stop", [0, 7, 14])
def test_resuming_gives_the_same_bits(mlp, mse, examples, split, stop):
    whole, _ = curve(mlp, mse, examples, split, 14, every_n_steps=1, budget=20)
    assert curve(mlp, mse, examples, split, 14, stop, every_n_steps=1, budget=20)[0] == whole


@pytest.mark.parametrize("rule", [{}, {"every_n_steps": 2}])
def test_a_budget_is_kept_and_the_first_audit_leaves_no_gap(mlp, mse, examples, split, rule):
    found, monitor = curve(mlp, mse, examples, split, 150, budget=3, total_steps=150, **rule)
    steps = [step for step in found if step != "end"]
    assert steps[1] <= 10
    assert len(steps) >= 20
    assert 0.75 < monitor.objective.passes / (3 * 150 * 12) <= 1  # the last audit is warm, and so cheaper


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"preconditioned": True, "coordinates": "filter"}, "own parameters"),
        ({"preconditioner": lambda *_: 1.0}, "preconditioned=True"),
        ({"coordinates": "filters"}, "coordinates"),
        ({"examples": 0}, "examples"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, cause):
    with pytest.raises(InputError, match=cause):
        probes.TrackedSpectrum(**settings)
