"""Every curvature, sharpness and noise probe, on small stand-ins for models that others wrote."""

import copy
import gc
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from equidyn import GaussNewton, Hessian, InputError, MeasurementError, Objective, probes
from equidyn.models import import_escnn


def every_probe(head=None):
    """Just enough of each to run all of its code."""
    return [
        probes.HessianSpectrum(k=1, max_matvecs=2, gradient_share=True),
        probes.HessianSpectrum(k=1, max_matvecs=2, matrix="gauss_newton", outputs=head),
        probes.HessianTrace(matvecs=4),
        probes.SpectralDensity(steps=2, vectors=2, points=10),
        probes.BatchSpectra(k=1, max_matvecs=1),
        probes.Stability(max_matvecs=2),
        probes.Sharpness(directions=1, distances=[0.1], ascent_steps=1),
        probes.BatchSharpness(),
        probes.LossLandscape(points=2),
        probes.LayerNorms(),
        probes.GradientNoise(),
        probes.HessianNoise(),
        probes.NoiseSpectrum(k=1),
    ]


def measure_all(objective, head=None):
    return {name: value for probe in every_probe(head) for name, value in probe(objective).items()}


def classify(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def labelled(*shape):
    return [(torch.randn(shape), torch.randint(3, shape[:1])) for _ in range(3)]


class ResNet(nn.Module):
    """Batch norm, in-place operations, dropout, and frozen and unused parameters."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 2, 3).requires_grad_(False)
        self.block = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(inplace=True))
        self.unused, self.dropout, self.head = nn.Linear(1, 1), nn.Dropout(0.3), nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x)
        x += self.block(x.clone())
        return self.head(self.dropout(nn.functional.max_pool2d(x, 2).flatten(1)))


class Gpt(nn.Module):
    """Fused attention with dropout, tied weights, keyword inputs, and a loss of its own."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.mix = nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 12)
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        parts = self.mix(self.norm(x))[:, None].chunk(3, -1)
        x = x + scaled_dot_product_attention(*parts, is_causal=True, dropout_p=0.2 * self.training)[:, 0]
        logits = self.head(x)
        return {"loss": cross_entropy(logits[:, :-1].mT, labels[:, 1:]), "logits": logits}


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 3, batch_first=True), nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def resnet():
    return ResNet(), classify, labelled(4, 1, 6, 6), "head"


def gpt():
    batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(5, (3, 2, 4))]
    return Gpt(), lambda model, batch: model(**batch)["loss"], batches, "head"


def lstm():
    return Lstm(), classify, labelled(4, 2, 2), None


def escnn_in_eval_mode():
    escnn = import_escnn()
    space = escnn.gspaces.rot2dOnR2(4)
    scalar, regular = (escnn.nn.FieldType(space, [r]) for r in (space.trivial_repr, space.regular_repr))

    def loss_fn(model, batch):
        return (model(scalar(batch[0])).tensor.flatten(1).tanh() - batch[1][:, None]).square().mean()

    return escnn.nn.R2Conv(scalar, regular, 3).eval(), loss_fn, labelled(4, 1, 3, 3), None


STAND_INS = [resnet, gpt, lstm, escnn_in_eval_mode]


@pytest.mark.parametrize("stand_in", [resnet, gpt, lstm])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_products_match_differences_of_plain_float64_gradients(stand_in, mode):
    model, loss_fn, batches, _ = stand_in()
    twin, batch = copy.deepcopy(model).double().train(mode == "train"), batches[0]
    wide = (batch[0].double(), batch[1]) if isinstance(batch, tuple) else batch
    parameters = [p for p in twin.parameters() if p.requires_grad]
    point = nn.utils.parameters_to_vector(parameters).detach()
    vector = torch.randn_like(point)

    def same_masks(model, batch):
        torch.manual_seed(1)
        return loss_fn(model, batch)

    def gradient(step):
        nn.utils.vector_to_parameters(point + step * vector, parameters)
        parts = torch.autograd.grad(same_masks(twin, wide), parameters, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    expected = (gradient(1e-6) - gradient(-1e-6)) / 2e-6
    nn.utils.vector_to_parameters(point, parameters)
    for own, data, tolerance in ((twin, wide, 1e-7), (model, batch, 1e-4)):
        product = Hessian(Objective(own, same_masks, [data], mode=mode)) @ vector
        assert (product - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("stand_in", STAND_INS)
def test_training_in_mixed_precision_is_bit_identical_with_every_probe(stand_in):
    def trained(measure):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model, loss_fn, batches, head = stand_in()
        optimizer = torch.optim.Adam(model.train().parameters(), lr=0.01)
        objective = Objective(model, loss_fn, batches, optimizer=optimizer)
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            # CPUs without bfloat16 cannot run an LSTM in it.
            with torch.autocast("cpu", enabled=stand_in is not lstm):
                loss = loss_fn(model, batch)
                model.train(stand_in is not escnn_in_eval_mode)
                if measure and step == 1:  # between the two passes, where most can go wrong
                    metrics = measure_all(objective, head)
                    assert metrics["sharpness/random"] > 0 < metrics["stability/eig_residual"]
                model.train()
            loss.backward()
            optimizer.step()
        tensors = [*model.state_dict().values(), torch.get_rng_state()]
        tensors += [value for state in optimizer.state.values() for value in state.values()]
        return [tensor.tolist() for tensor in tensors], random.random(), np.random.rand()

    assert trained(measure=True) == trained(measure=False)


def test_an_escnn_model_in_eval_mode_measures_as_in_train_mode():
    model, loss_fn, batches, _ = escnn_in_eval_mode()
    objective = Objective(model, loss_fn, batches, optimizer=torch.optim.SGD(model.parameters()))
    in_eval_mode = measure_all(objective)
    model.train()
    assert in_eval_mode == measure_all(objective)


class Checkpointed(nn.Sequential):
    reentrant = None

    def forward(self, x):
        x, inner = self[0](x), nn.Sequential(*list(self)[1:-1])
        return self[-1](
            inner(x) if self.reentrant is None else checkpoint(inner, x, use_reentrant=self.reentrant)
        )


@pytest.fixture(scope="module")
def plain():
    """A model, its batches, and its metrics where nothing is in the way."""
    torch.manual_seed(0)
    model = Checkpointed(nn.Linear(2, 3), nn.Linear(3, 3), nn.Dropout(0.2), nn.Tanh(), nn.Linear(3, 3))
    batches = labelled(4, 2)
    return (
        model,
        batches,
        measure_all(Objective(model, classify, batches, optimizer=torch.optim.SGD(model.parameters()))),
    )


@pytest.mark.parametrize(
    "obstacle", ["reentrant", "non-reentrant", "compile", "autocast", "no_grad", "inference_mode", "no cache"]
)
def test_no_obstacle_changes_a_metric(plain, obstacle):
    model, batches, expected = copy.deepcopy(plain)
    model.reentrant = {"reentrant": True, "non-reentrant": False}.get(obstacle)
    if obstacle == "compile":
        model = torch.compile(model, backend="aot_eager")
    options = {
        "optimizer": torch.optim.SGD(model.parameters()),
        "cache_bytes": 2**20 * (obstacle != "no cache"),
    }
    contexts = {
        "autocast": lambda: torch.autocast("cpu"),
        "no_grad": torch.no_grad,
        "inference_mode": torch.inference_mode,
    }
    with contexts.get(obstacle, nullcontext)():
        batches = [(x + 0, y + 0) for x, y in batches]
        assert measure_all(Objective(model, classify, batches, **options)) == pytest.approx(
            expected, abs=1e-6
        )
    assert "apply" not in vars(CheckpointFunction)


@pytest.mark.parametrize("obstacle", ["reentrant", "non-reentrant", "compile"])
def test_compiled_or_checkpointed_training_is_bit_identical_with_every_probe(plain, obstacle):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def trained(measure):
        model, batches, _ = copy.deepcopy(plain)
        model.reentrant = {"reentrant": True, "non-reentrant": False}.get(obstacle)
        if obstacle == "compile":
            model = torch.compile(model, backend=backend)
        torch.manual_seed(0)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        objective = Objective(model, classify, batches, optimizer=optimizer)
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            loss = classify(model, batch)
            if measure and step == 1:  # while the graph awaits its recomputation
                assert measure_all(objective)["sharpness/random"] > 0
            loss.backward()
            optimizer.step()
        return [tensor.tolist() for tensor in (*model.state_dict().values(), torch.get_rng_state())]

    expected, compiled = trained(measure=False), len(graphs)
    assert trained(measure=True) == expected
    assert len(graphs) == compiled  # measuring makes nothing compile again
    assert bool(graphs) == (obstacle == "compile")


def test_memory_is_flat_over_200_measurements_without_the_garbage_collector(plain):
    model, batches, _ = copy.deepcopy(plain)
    objective = Objective(model, classify, batches, optimizer=torch.optim.SGD(model.parameters()))
    chosen, activations, live = every_probe(), [], []
    model[3].register_forward_hook(
        lambda _, __, out: activations.append(StorageWeakRef(out.untyped_storage()))
    )
    gc.freeze()  # so that only what is made from here on is listed
    gc.disable()
    try:
        for _ in range(16):
            for probe in chosen:
                probe(objective)
            live.append(sum(thing.nbytes for thing in gc.get_objects() if type(thing) is torch.Tensor))
        held_by_graphs = sum(not storage.expired() for storage in activations)
    finally:
        gc.enable()
        gc.unfreeze()
    assert len(activations) > 16 * len(chosen) >= 200
    assert (held_by_graphs, live[-1]) == (0, live[1])


def test_class_weights_give_the_same_curvature_however_they_are_batched(mlp, split):
    weights = torch.tensor([1.0, 9.0], dtype=torch.float64)
    examples = torch.randn(4, 3, dtype=torch.float64), torch.tensor([0, 0, 0, 1])

    def loss_fn(model, batch):
        return cross_entropy(model(batch[0]), batch[1], weight=weights)

    whole, halves = (
        Objective(mlp, loss_fn, split(examples, size), weight_fn=lambda batch: weights[batch[1]].sum())
        for size in (4, 2)
    )
    for matrix in (Hessian, GaussNewton):
        torch.testing.assert_close(matrix(halves) @ torch.eye(32), matrix(whole) @ torch.eye(32))


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda _: torch.nan, "is nan"), (lambda own: own.random(), "Two passes")]
)
def test_every_probe_refuses_a_loss_that_is_not_finite_or_does_not_repeat(plain, fault, message):
    model, batches, own = *plain[:2], random.Random(0)
    for probe in every_probe():
        objective = Objective(model, lambda m, b: classify(m, b) + fault(own), batches)
        objective.optimizer = torch.optim.SGD(model.parameters())
        with pytest.raises(MeasurementError, match=message):
            probe(objective)


def test_a_one_shot_loader_serves_every_measurement_of_one_objective(plain):
    model, loader = plain[0], iter(plain[1])
    objective = Objective(model, classify, loader)
    assert objective.loss() == objective.loss() == Objective(model, classify, plain[1]).loss()
    with pytest.raises(InputError, match="used up"):
        Objective(model, classify, loader)
