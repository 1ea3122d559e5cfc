"""Tests on the simulated device. test_simulated_device.py runs them as

python tests/device/simulated_device.py -m pytest tests/device/checks.py
"""

import copy
import os
import random
from pathlib import Path

import numpy as np
import pytest
import simulated_device
import torch
import torch.distributed as dist
import yaml
from simulated_device import rules, watching
from torch import nn

from equidyn import MeasurementError, Objective, assert_equivariant, load_runs, probes, top_eigenpairs
from equidyn.config import defaults
from equidyn.models import build_network
from equidyn.objective._distributed import _for_sending, fingerprint
from equidyn.symmetry import FieldType, FilterSplit
from equidyn.training._tasks import Task

DEVICE = simulated_device.install()
MODULE = torch.get_device_module(DEVICE)
ON_DEVICE = "trainer.accelerator=auto"
SMALL = ["model.match=width", "model.width=4", "model.depth=2", "batch_size=4", "trainer.limit_val_batches=1"]
SMALL += ["trainer.limit_test_batches=1", "trainer.log_every_n_steps=1"]


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    return Path(os.environ.get("EQUIDYN_TEST_DATA") or tmp_path_factory.mktemp("data"))


@pytest.fixture
def like_mps(monkeypatch):
    monkeypatch.setattr(rules, "float64", False)


def callbacks(settings):
    return [f"callbacks.{setting}" for setting in settings.split()]


def metrics(folder):
    rows = load_runs(folder)
    found = dict(zip(zip(rows["step"], rows["metric"], strict=True), rows["value"], strict=True))
    assert not [name for _, name in found if name.startswith("failed/")]
    return found


def last_checkpoint(folder):
    return torch.load(folder / "checkpoints" / "last.ckpt", map_location="cpu", weights_only=True)


def assert_alike(found, on_cpu):
    assert found.keys() == on_cpu.keys()
    unlike = {
        key: (found[key], wanted)
        for key, wanted in on_cpu.items()
        if not np.allclose(found[key], wanted, rtol=1e-3, atol=1e-5, equal_nan=True)
    }
    assert not unlike


def test_the_device_refuses_what_a_gpu_refuses():
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="generator"):
        x.normal_(generator=torch.Generator())
    with pytest.raises(TypeError):
        x.numpy()


def test_conjugate_views_keep_their_meaning():
    def curvature(z):
        loss = torch.fft.irfft(z @ z.conj() * z).tanh().sum()
        (gradient,) = torch.autograd.grad(loss, z, create_graph=True)
        return torch.autograd.grad(gradient.abs().sum(), z)[0].cpu()

    z = torch.randn(3, 3, dtype=torch.complex128)
    torch.testing.assert_close(curvature(z.to(DEVICE).requires_grad_()), curvature(z.requires_grad_()))


def test_every_kind_of_wait_is_counted():
    x = torch.ones(2, device=DEVICE)
    for wait in (x.tolist, x.cpu, x[0].item, lambda: x[x > 0], lambda: x.equal(x), lambda: x.new_tensor([1])):
        with watching() as traffic:
            wait()
        assert traffic.waits.total() == 1


def test_two_steps_through_the_emulated_kernels_give_the_metrics_of_the_cpu(run):
    # One measurement, since a warm-started solve seeds its random vectors with the bits of its start.
    arguments = ["experiment=quick", "model=deformable", *SMALL, "trainer.max_steps=2"]
    arguments += callbacks("every_n_steps=null at_steps=[2] examples=2 batch_size=2 hessian.k=2")
    arguments += callbacks("gradient_noise.examples=6 sharpness.directions=2 sharpness.ascent_steps=2")
    arguments += callbacks("tracked.audit_factor=1")  # the larger audit is warm-started too
    with watching() as traffic:
        folder = run(*arguments, ON_DEVICE)
    assert traffic.launches > 100
    assert "Simulated GPU" in (folder / "meta.json").read_text()
    found = metrics(folder)
    assert {
        (2, "hessian/eig_1"),
        (2, "noise/trace"),
        (2, "sharpness/worst"),
        (2, "test/loss"),
    } <= found.keys()
    assert_alike(found, metrics(run(*arguments)))


EVERY_PROBE = [
    *SMALL,
    *("model=relaxed_group", "callbacks=all", "trainer.max_steps=1"),
    *callbacks("every_n_steps=null at_steps=[1] examples=2 batch_size=1 gradient_noise.examples=3"),
    *callbacks("hessian_noise.examples=6 noise_spectrum.examples=12 density.steps=3 density.vectors=2"),
    *callbacks("trace.matvecs=4 landscape.points=3 sharpness.directions=2 sharpness.ascent_steps=2"),
    *callbacks("split.enabled=true split.layers=false stability.max_matvecs=3 tracked.audit_factor=1"),
]
for solver in ("hessian", "batch_spectra", "gauss_newton", "filter", "filter_scaled", "split", "irreps"):
    EVERY_PROBE += callbacks(f"{solver}.k=1 {solver}.max_matvecs=3")


def test_every_probe_gives_the_metrics_of_the_cpu_without_float64(run, like_mps, monkeypatch):
    """A new probe joins this test by being enabled in configs/callbacks/all.yaml."""
    offered = {getattr(probes, name) for name in probes.__all__} - {probes.Metrics, probes.Probe}
    offered = {probe for probe in offered if isinstance(probe, type)}
    measured = set()

    def noting(call):
        def noted(self, objective):
            result = call(self, objective)
            if result and objective.point().device == DEVICE:
                measured.add(type(self))
            return result

        return noted

    for probe in offered:
        monkeypatch.setattr(probe, "__call__", noting(probe.__call__))
    found = metrics(run(*EVERY_PROBE, ON_DEVICE))
    assert not offered - measured, "Enable these in configs/callbacks/all.yaml."
    assert_alike(found, metrics(run(*EVERY_PROBE)))


@pytest.mark.parametrize("measure", [Objective.loss, Objective.loss_and_gradient, probes.HessianSpectrum()])
def test_a_loss_that_is_read_late_is_still_refused(measure):
    batches = [torch.tensor([[value, 1.0]]).to(DEVICE) for value in (0.0, 1.0, float("inf"))]
    model = nn.Linear(1, 3).to(DEVICE)
    objective = Objective(model, lambda model, x: model(x[:, 1:]).square().sum() + x[0, 0], batches)
    with pytest.raises(MeasurementError, match="loss of measuring batch 2 is inf"):
        measure(objective)


def test_training_with_dropout_is_bit_identical_when_measured_and_when_resumed(run, tmp_path, monkeypatch):
    plain = [*SMALL, ON_DEVICE, "callbacks=none", "model.dropout=0.3", "model.norm=batch"]
    plain += ["trainer.max_steps=4", "trainer.val_check_interval=2"]
    measured = [*plain, "callbacks.every_n_steps=1", "callbacks.examples=4", "callbacks.hessian.enabled=true"]
    measured += ["callbacks.hessian.k=1", "callbacks.hessian.max_matvecs=2"]
    unmeasured, unbroken = run(*plain), run(*measured)

    def fail_late(task, *arguments, step=Task.training_step):
        if task.global_step == 3:
            raise OSError("The node is lost.")
        return step(task, *arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="node is lost"):
        patch.setattr(Task, "training_step", fail_late)
        run(*measured, f"run_dir={tmp_path}")
    assert 0 < last_checkpoint(tmp_path)["global_step"] < 4
    resumed = run(*measured, f"run_dir={tmp_path}", "resume=true")

    np.testing.assert_equal(metrics(resumed), metrics(unbroken))
    wanted = last_checkpoint(unmeasured)
    for found in map(last_checkpoint, (unbroken, resumed)):
        for part in (lambda c: c["state_dict"], lambda c: c["optimizer_states"][0]["state"]):
            torch.testing.assert_close(part(found), part(wanted), rtol=0, atol=0)


CONFIGS = Path(__file__).parents[2] / "configs"


def sections(name, dimensions, periodic=False, **settings):
    model = defaults("model") | yaml.safe_load((CONFIGS / "model" / f"{name}.yaml").read_text("utf-8"))
    model |= {"group": "c8" if dimensions == 2 else "octahedral", "match": "width", "width": 24, "depth": 3}
    task = {"name": "super_resolve", "inputs": ["vector"], "factor": 2}
    return model | settings, task | {"dimensions": dimensions, "periodic": periodic}


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIGS.glob("model/*.yaml")))
def test_no_pass_through_a_model_waits_for_the_device(name, dimensions, periodic):
    network = build_network(*sections(name, dimensions, periodic)).to(DEVICE)
    x = torch.randn(1, dimensions, *[2] * dimensions).to(DEVICE)
    with watching() as traffic:
        network(x).sum().backward()
    assert not traffic.waits


def test_the_search_for_a_width_draws_nothing_from_the_default_device():
    def first_filter(**settings):
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return build_network(*sections("cnn", 2, **settings)).convolutions[0].weight.cpu()

    assert torch.equal(first_filter(match="parameters"), first_filter(match="width"))


def regression(device, mse, width=6, batches=4, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 2)).to(device)
    pairs = [(torch.randn(4, 3).to(device), torch.randn(4, 2).add(1).to(device)) for _ in range(batches)]
    return Objective(model, mse, pairs, **options)


@pytest.mark.parametrize(("k", "batches", "cache_bytes"), [(5, 2, 2**30), (1, 8, 2**30), (1, 2, 0)])
def test_the_eigensolver_waits_at_most_twice_a_product(mse, k, batches, cache_bytes):
    objective = regression(DEVICE, mse, batches=batches, cache_bytes=cache_bytes)
    probe = probes.HessianSpectrum(k=k, gradient_share=k == 5)  # with 5, as in the default config
    for _ in ("cold", "warm"):
        with watching() as traffic:
            found = probe(objective)
        assert found["hessian/converged"]
        assert 1 <= traffic.waits.total() / found["hessian/matvecs"] <= 2, traffic.waits
        objective.parameters[0].data.mul_(1.02)


@pytest.mark.parametrize("float64", [True, False])
def test_very_long_vectors_take_no_more_waits(monkeypatch, float64):
    monkeypatch.setattr(rules, "float64", float64)

    class Diagonal:
        shape, dtype, device = (2**17 + 9,) * 2, torch.float32, DEVICE
        entries = torch.cat([torch.rand(2**17 + 8), torch.tensor([50.0])]).to(DEVICE)

        def __matmul__(self, vectors):
            return self.entries[:, None] * vectors

    with watching() as traffic:
        pairs = top_eigenpairs(Diagonal(), k=1, tol=1e-4)
    assert pairs.values.item() == pytest.approx(50, rel=1e-5)
    assert traffic.waits.total() <= 2 * pairs.matvecs


@pytest.mark.parametrize("float64", [True, False])
def test_the_noise_probe_reads_no_gradient_back(mse, monkeypatch, float64):
    monkeypatch.setattr(rules, "float64", float64)
    objective = regression(DEVICE, mse, width=50, check_derivatives=False)
    with watching() as traffic:
        found = probes.GradientNoise()(objective)
    assert 0 < traffic.largest_read <= 3 * len(objective.batches) + 1
    wanted = probes.GradientNoise()(regression("cpu", mse, width=50))
    assert found == {name: value and pytest.approx(value, rel=1e-5) for name, value in wanted.items()}


def test_a_checksum_takes_one_wait_and_is_that_of_the_cpu():
    tensors = [torch.randn(3, 4), torch.arange(5), torch.ones(2, dtype=torch.bool)]
    moved = [tensor.to(DEVICE) for tensor in tensors]
    with watching() as traffic:
        assert fingerprint(moved) == fingerprint(tensors)
    assert traffic.waits.total() == 1


def test_dropout_on_the_device_is_fixed_and_leaves_its_generators_alone(mse, monkeypatch):
    monkeypatch.setattr(rules, "count", 2)
    objective = regression(DEVICE, mse)
    objective.model.append(nn.Dropout(0.5))
    before = [MODULE.get_rng_state(i) for i in range(2)]
    loss = objective.loss()
    torch.testing.assert_close([MODULE.get_rng_state(i) for i in range(2)], before)
    torch.rand(5, device=DEVICE)
    assert objective.loss() == loss
    assert not objective.has_fixed_examples()


@pytest.mark.parametrize("count", [0, 1, 4])
def test_the_measuring_set_does_not_depend_on_the_number_of_devices(monkeypatch, count):
    class Drawn:
        def __init__(self):
            self.own = torch.Generator()

        def __iter__(self):
            draws = torch.rand(()), random.random(), np.random.rand(), torch.rand((), generator=self.own)
            yield torch.tensor([draws])

    monkeypatch.setattr(rules, "count", count)
    [batch] = Objective(nn.Linear(4, 1), lambda model, x: model(x).sum(), Drawn()).batches
    released = [0.3379032, 0.98948675, 0.70787108, 0.32545048]
    assert batch[0].tolist() == pytest.approx(released)


def test_tf32_does_not_make_an_equivariant_layer_fail(monkeypatch):
    monkeypatch.setattr(rules, "tf32", True)
    layer, x = nn.Conv2d(1, 1, 3, padding=1).to(DEVICE), torch.randn(2, 1, 8, 8).to(DEVICE)
    exact = copy.deepcopy(layer).cpu()(x.cpu())
    assert (layer(x).cpu() - exact).abs().max() > 1e-5

    def mean_over_rotations(x):  # of a layer that sees each rotated copy with other rounding
        return sum(layer(x.rot90(k, (2, 3)) * (k + 3)).rot90(-k, (2, 3)) / (k + 3) for k in range(4))

    layer.bias.data.zero_()
    with torch.no_grad():
        gap = mean_over_rotations(x.rot90(1, (2, 3))) - mean_over_rotations(x).rot90(1, (2, 3))
    assert gap.norm() > 5e-5 * mean_over_rotations(x).norm()
    assert_equivariant(mean_over_rotations, x, "scalar", "scalar")


def test_the_filter_split_needs_no_index_add(monkeypatch):
    monkeypatch.setattr(rules, "nondeterministic", {"index_add", "index_add_", "_index_put_impl_"})
    torch.use_deterministic_algorithms(True)
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="deterministic"):
        x.index_add(0, torch.arange(2, device=DEVICE), x)
    scalar = FieldType("c4", ["scalar"])
    weight = torch.randn(1, 1, 3, 3).to(DEVICE).requires_grad_()
    split = FilterSplit(weight, scalar.action, scalar.action, scalar.group)
    [gradient] = torch.autograd.grad(split.parts(weight)[0].square().sum() / 2, weight, create_graph=True)
    [product] = torch.autograd.grad(gradient, weight, weight)
    mean = sum(weight.detach().cpu().rot90(k, (2, 3)) for k in range(4)) / 4
    torch.testing.assert_close([gradient.cpu(), product.cpu()], [mean, mean])


@pytest.mark.parametrize(
    ("config", "from_cpu", "from_device"),
    [
        ("simulated:nccl", "simulated", "simulated"),
        ("cpu:gloo,cuda:gloo", "cpu", "cpu"),
        ("cpu:gloo,simulated:nccl", "cpu", "simulated"),
    ],
)
def test_sums_are_sent_from_a_device_that_the_back_end_serves(monkeypatch, config, from_cpu, from_device):
    monkeypatch.setattr(dist, "get_backend", lambda: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda: config)
    sent = [_for_sending(torch.ones(2, device=device)) for device in ("cpu", DEVICE)]
    assert [tensor.device.type for tensor in sent] == [from_cpu, from_device]
