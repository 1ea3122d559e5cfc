import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from equidyn import Hessian, MeasurementError, Objective, probes
from equidyn.models import import_escnn


def squared_output(model, x):
    return model(x).square().mean()


def noisy_model():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, 2))


def snapshot(model):
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
    return (
        [tensor.clone().tolist() for tensor in tensors],
        [module.training for module in model.modules()],
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("flags", ["train", "eval", "mixed"])
def test_measuring_leaves_no_trace(mode, flags):
    model, x = noisy_model(), torch.randn(12, 3)
    squared_output(model, x).backward()
    model.train(flags != "eval")
    model[1].train(flags == "train")

    def loss_fn(model, x):
        return squared_output(model, x + random.random() + np.random.rand())

    before = snapshot(model)
    objective = Objective(model, loss_fn, x.split(4), mode=mode)
    for probe in (probes.HessianSpectrum(k=2), probes.Sharpness(), probes.GradientNoise()):
        assert copy.deepcopy(probe)(objective) == probe(objective)
    with pytest.raises(ZeroDivisionError), objective.displaced(torch.ones_like(objective.point())):
        _ = objective.loss() / 0
    assert snapshot(model) == before


def test_a_graph_that_awaits_its_backward_pass_survives():
    model, x = noisy_model(), torch.randn(12, 3)
    loss = squared_output(model, x)
    expected = torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0]
    probes.Sharpness()(Objective(model, squared_output, [x]))
    loss.backward()
    assert torch.equal(model[0].weight.grad, expected)


def test_the_modes_measure_batch_statistics_and_running_ones():
    model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), 5 * torch.randn(12, 3)
    for mode in ("train", "eval"):
        expected = squared_output(copy.deepcopy(model).train(mode == "train"), x).item()
        for training in (True, False):
            assert Objective(model.train(training), squared_output, [x], mode=mode).loss() == expected
    model.train()[1].eval()  # frozen while the rest trains
    assert Objective(model, squared_output, [x]).loss() == squared_output(model, x).item()


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_an_escnn_model_in_eval_mode_is_measured_through_its_weights(mode):
    escnn = import_escnn()
    space = escnn.gspaces.rot2dOnR2(4)
    scalar, regular = (escnn.nn.FieldType(space, [r]) for r in (space.trivial_repr, space.regular_repr))
    layer, x = escnn.nn.R2Conv(scalar, regular, 3), torch.randn(4, 1, 5, 5)

    def loss_fn(model, x):
        return model(scalar(x)).tensor.square().mean()

    both = [probes.Sharpness(), lambda objective: probes.HessianSpectrum(k=2)(objective)]  # no warm start
    expected = [probe(Objective(layer, loss_fn, [x])) for probe in both]
    cached = layer.eval().filter
    assert [probe(Objective(layer, loss_fn, [x], mode=mode)) for probe in both] == expected
    assert expected[0]["sharpness/random"] > 0
    assert layer.filter is cached
    assert not layer.training


def test_autocast_and_its_weight_cache_do_not_reach_a_measurement():
    model, x = nn.Linear(3, 2), torch.randn(8, 3)
    expected = probes.Sharpness()(Objective(model, squared_output, [x]))

    def cast_again(model, x):
        with torch.autocast("cpu"):
            return model(x).float().square().mean()

    with torch.autocast("cpu"):
        model(x)  # fills the cache
        assert probes.Sharpness()(Objective(model, squared_output, [x])) == expected
        recast = probes.Sharpness()(Objective(model, cast_again, [x]))
    assert recast["sharpness/random"] == pytest.approx(expected["sharpness/random"], rel=0.05)


def test_a_compiled_model_is_measured_uncompiled(mlp, examples):
    vector = torch.randn(32, dtype=torch.float64)
    expected = Hessian(Objective(mlp, squared_output, [examples[0]])) @ vector
    compiled = torch.compile(mlp, backend="aot_eager")
    assert torch.equal(Hessian(Objective(compiled, squared_output, [examples[0]])) @ vector, expected)


def test_fused_attention_has_the_curvature_of_its_formula():
    model, x = nn.Linear(4, 4).double(), torch.randn(2, 1, 5, 4, dtype=torch.float64)

    def fused(model, x):
        return nn.functional.scaled_dot_product_attention(model(x), x, x).square().mean()

    def written_out(model, x):
        return (torch.softmax(model(x) @ x.mT / 2, dim=-1) @ x).square().mean()

    products = [Hessian(Objective(model, loss, [x])) @ torch.eye(20) for loss in (fused, written_out)]
    torch.testing.assert_close(*products)


def test_another_librarys_reentrant_checkpointing_is_refused():
    class CheckpointFunction(torch.autograd.Function):
        forward = staticmethod(lambda ctx, module, x: module(x))

    objective = Objective(
        nn.Linear(1, 1), lambda m, x: CheckpointFunction.apply(m, m(x)).sum(), [torch.ones(1, 1)]
    )
    for measure in (objective.loss_and_gradient, lambda: Hessian(objective) @ torch.ones(2)):
        with pytest.raises(MeasurementError, match="checkpointing of its own"):
            measure()


def test_reduced_float32_precision_is_off_only_while_measuring():
    def settings():
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32

    try:
        torch.set_float32_matmul_precision("medium")
        with Objective(nn.Linear(1, 1), squared_output, [torch.ones(1, 1)]).measuring():
            assert settings() == ("highest", False)
        assert settings() == ("medium", True)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_transformer_has_one_loss_with_and_without_gradients():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    model, padding = nn.TransformerEncoder(layer, 1), torch.tensor([[False, False, True]])

    def loss_fn(model, x):
        return model(x, src_key_padding_mask=padding).pow(4).mean()

    objective = Objective(model, loss_fn, [torch.randn(1, 3, 4)], mode="eval")
    assert objective.loss() == objective.loss_and_gradient()[0]


def test_a_cache_and_the_attribute_that_describes_it_are_restored_together():
    class Positions(nn.Linear):
        def __init__(self):
            super().__init__(3, 1)
            self.length = self.calls = 0

        def forward(self, x):
            self.calls += 1
            if len(x) > self.length:
                self.length = len(x)
                self.register_buffer("table", torch.arange(len(x))[:, None])
            return super().forward(x + self.table[: len(x)]) / self.calls

    model, x = Positions(), torch.randn(4, 3)
    measured = Objective(model, squared_output, [x, x]).loss()
    assert (model.length, model.calls, list(model.buffers())) == (0, 0, [])
    assert measured == squared_output(model, x).item()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_is_restored():
    model, x = torch.jit.script(noisy_model()), torch.randn(12, 3)
    squared_output(model, x).backward()
    before = snapshot(model)
    assert len({Objective(model, squared_output, [x], mode=mode).loss() for mode in ("train", "eval")}) == 2
    assert snapshot(model) == before
