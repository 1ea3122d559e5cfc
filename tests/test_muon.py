import copy

import pytest
import torch
from torch import nn

from equidyn import InputError, Muon
from equidyn.models import GroupConv, RelaxedGroupConv
from equidyn.symmetry import FieldType

MODELS = ["cnn", "deformable", "relaxed_translation"]
MODELS += [kind + name for kind in ("", "relaxed_") for name in ("group", "steerable", "scale_group")]


def with_gradients(*pairs):
    for ours, theirs in pairs:
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.reshape(theirs.shape).clone()


def test_it_is_torchs_muon_on_flattened_filters_and_torchs_adamw_on_the_rest():
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Linear(4, 7), nn.Embedding(6, 3))
    filters = [model[0].weight, model[2].weight]
    rest = [p for p in model.parameters() if all(p is not f for f in filters)]
    matrices, others = [f.detach().flatten(1).clone() for f in filters], [p.detach().clone() for p in rest]
    pairs = list(zip(filters + rest, matrices + others, strict=True))
    ours = Muon(model, lr=0.02, weight_decay=0.1, adamw_lr=0.005)
    peers = [
        torch.optim.Muon(matrices, lr=0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=0.005, weight_decay=0.1),
    ]
    for step in range(4):
        if step == 2:
            state, ours = copy.deepcopy(ours.state_dict()), Muon(model)
            ours.load_state_dict(state)
        with_gradients(*pairs)
        for optimizer in (ours, *peers):
            optimizer.step()
    assert all(torch.equal(weight.flatten(), peer.flatten()) for weight, peer in pairs)


def matrices_by_hand(model, name, tensor):
    """`[matrices, outputs, inputs x taps]`, from the documented shapes of each layer's weight."""
    if model in ("relaxed_group", "relaxed_scale_group"):
        banks = tensor
    elif model == "relaxed_translation":
        banks = torch.stack(tensor.chunk(3))
    else:
        banks = tensor[None]
    is_transposed = model in ("group", "relaxed_group") and "conv3" in name
    return (banks.transpose(1, 2) if is_transposed else banks).flatten(2)


@pytest.mark.parametrize("model", MODELS)
def test_each_models_filters_step_along_the_polar_factor_of_their_gradient(small_network, model):
    network = small_network(model, depth=3, width=12, norm="batch")
    before = {name: p.detach().clone() for name, p in network.named_parameters()}
    for parameter in network.parameters():
        parameter.grad = torch.randn_like(parameter)
    Muon(network, lr=1.0).step()
    filters = 0
    for name, parameter in network.named_parameters():
        step = before[name] - parameter.detach()
        if not (".conv" in name and name.endswith(".weight")):  # AdamW's first step is the gradient's sign
            torch.testing.assert_close(step, parameter.grad.sign(), atol=1e-3, rtol=0)
            continue
        steps, gradients = (matrices_by_hand(model, name, one).double() for one in (step, parameter.grad))
        u, s, vh = torch.linalg.svd(gradients, full_matrices=False)
        s = s / s.norm(dim=-1, keepdim=True)
        for _ in range(5):  # what Newton-Schulz does to each singular value
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        expected = 0.2 * max(steps.shape[1:]) ** 0.5 * (u * s[:, None]) @ vh
        assert (steps - expected).norm() < 0.06 * expected.norm(), name  # torch iterates in bfloat16
        filters += 1
    assert filters == 3


@pytest.mark.parametrize("kind", [GroupConv, RelaxedGroupConv])
def test_a_depthwise_filter_is_no_matrix(kind):
    fields = FieldType("c4", ["regular"] * 2)
    model = nn.Sequential(kind(fields, fields, depthwise=True), nn.Conv2d(8, 8, 3, groups=8), nn.Linear(2, 2))
    (weight,) = Muon(model).param_groups[0]["params"]
    assert weight is model[2].weight


def test_torchs_other_layers_give_a_matrix_for_each_map():
    layers = [nn.Conv1d(4, 6, 3, groups=2), nn.ConvTranspose2d(4, 6, 3), nn.MultiheadAttention(4, 2)]
    model = nn.Sequential(*layers)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    (optimizer := Muon(model)).step()
    shapes = [optimizer.state[p]["momentum_buffer"].shape for p in optimizer.param_groups[0]["params"]]
    assert shapes == [(2, 3, 6), (1, 6, 36), (3, 4, 4), (1, 4, 4)]


def test_what_it_cannot_use_is_refused():
    with pytest.raises(InputError, match="Pass the model"):
        Muon(nn.Linear(2, 2).parameters())
    with pytest.raises(InputError, match="finds no filter"):
        Muon(nn.LayerNorm(2))
