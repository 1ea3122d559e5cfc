"""The cheaper graphs, against torch's own second derivatives in float64."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from equidyn import Hessian, Objective
from equidyn.objective._graph import nodes_of
from equidyn.objective._regraft import regrafting
from equidyn.objective._retained import RetainedGradient, retained_bytes

MIDDLES = {
    "plain": (2, lambda: nn.Conv2d(4, 4, 3, padding=1)),
    "strided": (2, lambda: nn.Conv2d(4, 4, (3, 2), stride=(2, 3), dilation=(1, 2), bias=False)),
    "depthwise": (2, lambda: nn.Conv2d(4, 4, 3, groups=4, padding=1, padding_mode="circular")),
    "transposed": (2, lambda: nn.ConvTranspose2d(4, 4, 3, stride=2, padding=1, output_padding=1, groups=2)),
    "1d": (1, lambda: nn.Conv1d(4, 4, 3, stride=2, groups=2)),
    "3d": (3, lambda: nn.Conv3d(4, 4, 2, stride=2)),
    "twice": (2, lambda: nn.Sequential(*[nn.Conv2d(4, 4, 3), nn.GELU("tanh")] * 2)),
}


def network(middle="plain"):
    torch.manual_seed(0)
    dimensions, make = MIDDLES[middle]
    conv = getattr(nn, f"Conv{dimensions}d")
    model = nn.Sequential(conv(2, 4, 2), nn.GELU(), make(), nn.GELU(), conv(4, 2, 1))
    return model.double(), 3 * torch.randn(3, 2, *[8] * dimensions, dtype=torch.float64)


def squared(model, x):
    return model(x).square().mean()


def torchs_product(loss, parameters, vector):
    gradient = torch.cat(
        [part.flatten() for part in torch.autograd.grad(loss, parameters, create_graph=True)]
    )
    parts = torch.autograd.grad(gradient, parameters, vector, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def check(objective, x, loss=squared):
    hessian = Hessian(objective)
    vectors = torch.randn(hessian.shape[0], 2, dtype=torch.float64)
    expected = [torchs_product(loss(objective.model, x), objective.parameters, v) for v in vectors.T]
    assert expected[0].any()
    torch.testing.assert_close(hessian @ vectors, torch.stack(expected, 1), rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("names", ["*", "0", "2", "4", "*.bias", "*.weight"])
@pytest.mark.parametrize("middle", MIDDLES)
def test_products_are_torchs_own_for_any_convolution_and_any_part_of_it(middle, names):
    model, x = network(middle)
    check(Objective(model, squared, [x]).restricted(names), x)


@pytest.mark.parametrize("frozen", [("0.weight", "0.bias"), ("2.weight",), ("0.weight", "2.bias")])
def test_frozen_parameters_leave_the_rest_right(frozen):
    model, x = network()
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    check(Objective(model, squared, [x]), x)


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x: model(x).sum(),
        lambda model, x: model(x).abs().mean(),
        lambda model, x: model(x[0]).square().mean(),
        lambda model, x: checkpoint(model, x, use_reentrant=False).square().mean(),
        lambda model, x: torch.autograd.grad(squared(model, x.requires_grad_()), x, create_graph=True)[
            0
        ].norm(),
    ],
    ids=["linear", "L1", "unbatched", "checkpointed", "gradient penalty"],
)
def test_unusual_losses_are_right(loss):
    model, x = network()
    check(Objective(model, lambda m, x: torch.enable_grad()(loss)(m, x.clone()), [x]), x.clone(), loss)


def test_a_gradient_that_the_users_hook_has_changed_is_left_alone():
    def loss(model, x):
        hidden = model[:3](x)
        hidden.grad_fn.register_hook(lambda parts, _: (parts[0], 2 * parts[1], parts[2]))
        return squared(model[3:], hidden)

    model, x = network()
    check(Objective(model, loss, [x]), x, loss)


def test_torchs_nodes_are_replaced_and_no_more_memory_is_kept():
    model, x = network()
    theirs = RetainedGradient([squared(model, x)], list(model.parameters()))
    with regrafting(loss := squared(model, x)):
        ours = RetainedGradient([loss], list(model.parameters()))
    slow = {"ConvolutionBackwardBackward0", "GeluBackwardBackward0"}
    assert slow <= {node.name() for node in nodes_of(theirs.parts)}
    assert not slow & {node.name() for node in nodes_of(ours.parts)}
    assert retained_bytes(ours) == retained_bytes(theirs)
