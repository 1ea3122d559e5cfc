from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from equidyn import FieldType, InputError, MeasurementError, Objective, probes

MOTIONS = ("rotation", "translation", "scale")
LIE = dict(zip(MOTIONS, ("lie", "lie_translation", "lie_scale"), strict=True))

pytestmark = pytest.mark.filterwarnings("error:The layers .* share one term")


@pytest.fixture(autouse=True)
def _float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def by_layer(metrics, motion, quantity="share"):
    start, end = f"attribution/{motion}/", f"/{quantity}"
    return {
        name[len(start) : -len(end)]: value
        for name, value in metrics.items()
        if name.startswith(start) and name[len(start) :].endswith(end)
    }


def attribute(model, x, out_type="scalar", in_type="scalar", **arguments):
    return probes.LieAttribution(in_type, out_type, **{"directions": 2} | arguments).measure(model, x)


def assert_all_in(layer, metrics, motions=MOTIONS):
    for motion in motions:
        total, shares = metrics[f"attribution/{motion}/total"], by_layer(metrics, motion)
        assert total > 1e-4 and layer in shares
        assert shares == pytest.approx({name: float(name == layer) for name in shares}, abs=1e-9)
        assert by_layer(metrics, motion, "norm") == pytest.approx(
            {name: total * (name == layer) for name in shares}, abs=1e-9 * total
        )


def generators(a, motion, stride):
    """L a for scalar maps, written out with NumPy's convention for differences."""
    if a.ndim == 2:
        return [torch.zeros_like(a)] * (2 if motion == "translation" else 1)
    dy, dx = torch.gradient(a, dim=(2, 3), edge_order=2)
    y, x = (torch.arange(n) - (n - 1) / 2 for n in a.shape[2:])
    y = y[:, None]
    return {
        "rotation": [y * dx - x * dy],
        "translation": [-dx / stride, -dy / stride],
        "scale": [-x * dx - y * dy],
    }[motion]


def dense_terms(chain, strides, x, motion):
    """[layers, examples, entries]: each layer's Lie derivative, pushed through the later layers."""
    jvp, terms, a = torch.autograd.functional.jvp, [], x
    for i, layer in enumerate(chain):
        b = layer(a).detach()
        pairs = zip(generators(a, motion, strides[i]), generators(b, motion, strides[i + 1]), strict=True)
        own = [jvp(layer, a, before)[1] - after for before, after in pairs]
        carried = [jvp(nn.Sequential(*chain[i + 1 :], nn.Identity()), b, v)[1] for v in own]
        if carried[0].ndim == 4:
            carried = [term[..., 1:-1, 1:-1] for term in carried]
        terms.append(torch.cat([term.flatten(1) for term in carried], dim=1))
        a = b
    return torch.stack(terms)


@pytest.mark.parametrize("seed", range(6))
def test_the_terms_of_a_random_chain_are_the_dense_ones_and_add_up_to_the_lie_derivative(seed, measure):
    torch.manual_seed(seed)
    kinds = [
        (nn.Conv2d(2, 2, 3), 1),
        (nn.Conv2d(2, 2, 3, stride=2, padding=1), 2),
        (nn.ConvTranspose2d(2, 2, 2, stride=2), 0.5),
        (nn.MaxPool2d(2), 2),
        (nn.GroupNorm(1, 2), 1),
        (nn.Tanh(), 1),
    ]
    chosen = [kinds[i] for i in torch.randperm(6)[:4]]
    chosen.append((Net(lambda net, a: net.fc(a.mean((2, 3))), fc=nn.Linear(2, 3)), 1))
    chain, strides = [layer for layer, _ in chosen], torch.tensor([1.0] + [s for _, s in chosen]).cumprod(0)
    chain[-1:] = [nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), chain[-1].fc]
    model, x = nn.Sequential(*chain), torch.randn(3, 2, 24, 28)
    metrics = attribute(model, x.split(2), "invariant", directions=3)
    whole = measure(probes.LieDerivative("scalar", "invariant"), model, x)
    for motion in MOTIONS:
        terms = dense_terms(chain, [*strides, 1], x, motion)
        derivative = terms.sum(0)
        sizes = derivative.norm(dim=1)
        names = ["0", "1", "2", "3", "4.0", "5"]
        shares = ((terms * derivative).sum(2) / sizes).mean(1) / sizes.mean()
        for quantity, expected in (("share", shares), ("norm", terms.norm(dim=2).mean(1))):
            expected = dict(zip(names, expected.tolist(), strict=True)) | {"4.1": 0}
            assert by_layer(metrics, motion, quantity) == pytest.approx(expected, rel=1e-8, abs=1e-10)
        assert metrics[f"attribution/{motion}/total"] == pytest.approx(whole[LIE[motion]], rel=1e-10)
        assert metrics[f"attribution/{motion}/total_stderr"] == pytest.approx(whole[f"{LIE[motion]}_stderr"])
        assert abs(metrics[f"attribution/{motion}/residual"]) < 1e-10


def test_random_directions_estimate_the_norms_of_a_field_output():
    chain = [nn.Conv2d(1, 3, 3, stride=2, padding=1), nn.Tanh(), nn.Conv2d(3, 2, 3)]
    x = torch.randn(8, 1, 20, 20)
    metrics = attribute(nn.Sequential(*chain), x, directions=16)
    for motion in MOTIONS:
        terms = dense_terms(chain, [1, 2, 2, 2], x, motion)
        found = list(by_layer(metrics, motion, "norm").values())
        assert found == pytest.approx(terms.norm(dim=2).mean(1).tolist(), rel=0.15, abs=1e-10)
        assert metrics[f"attribution/{motion}/total"] == pytest.approx(terms.sum(0).norm(dim=1).mean().item())
    assert not by_layer(attribute(nn.Sequential(*chain), x, directions=0), "scale", "norm")


def test_a_shares_standard_error_is_its_scatter_over_measuring_sets():
    model, x = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh()), torch.randn(24, 12, 1, 8, 8)
    found = [attribute(model, batch, motions=["rotation"], directions=0) for batch in x]
    shares, errors = (
        torch.tensor([metrics[f"attribution/rotation/0/{name}"] for metrics in found])
        for name in ("share", "share_stderr")
    )
    assert 0.7 < errors.mean() / shares.std() < 1.6


def pointwise(channels=4):
    return nn.Conv2d(4, channels, 1)


def in_place(net, x):
    h = net.a(x)
    h += net.b(h.clone())
    net.planted(h)  # its result is only in h
    return net.c(h) + h


def through_a_view(net, x):
    h = net.a(x)
    h[:, :2] = h[:, :2].tanh()
    return net.b(h)


def channels_last(net, x):
    h = net.planted(net.dense(x.permute(0, 2, 3, 1)))
    return net.a(h.permute(0, 3, 1, 2)) + x


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient

    jvp = backward


@pytest.mark.parametrize(
    ("forward", "planted", "name"),
    [
        (lambda net, x: net.c(net.planted(net.a(x)) + net.b(x)), nn.Conv2d(4, 4, 3, padding=1), "planted"),
        (lambda net, x: net.a(net.planted(net.a(x))) - x, nn.Softplus(), "planted"),
        (lambda net, x: net.b(torch.tanh(net.a(x))) + x, None, "tanh()"),
        (lambda net, x: net.b(net.a(x) * net.c(x)), None, "mul()"),
        (lambda net, x: net.b(Cube.apply(net.a(x))), None, "Cube()"),
        (lambda net, x: torch.cat([net.a(x), net.planted(x)], 1)[:, 2:], nn.Tanh(), "planted"),
        (lambda net, x: checkpoint(net.planted, net.a(x), use_reentrant=False), nn.Tanh(), "planted"),
        (in_place, nn.ReLU(inplace=True), "planted"),
        (through_a_view, None, "tanh()"),
        (channels_last, nn.LayerNorm(4), "planted"),
    ],
)
@pytest.mark.parametrize("side", [4, 7], ids=["as many pixels as channels", "more"])
def test_the_only_inexact_layer_gets_the_whole_attribution(forward, planted, name, side):
    model = Net(forward, a=pointwise(), b=pointwise(), c=pointwise(), dense=nn.Linear(4, 4), planted=planted)
    x = torch.randn(2, 4, side, side).contiguous(memory_format=torch.channels_last)
    assert_all_in(name, attribute(model.double(), x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_named_by_all_its_operations():
    model = nn.Sequential(pointwise(), torch.jit.script(nn.Sequential(nn.Tanh(), pointwise())))
    assert_all_in("Tanh+Convolution()", attribute(model, torch.randn(2, 4, 6, 6)))


def test_swapping_the_axes_of_a_map_mirrors_it():
    model = Net(lambda net, x: net.b(net.a(x).transpose(2, 3)), a=pointwise(), b=pointwise())
    assert_all_in("transpose()", attribute(model, torch.randn(2, 4, 6, 6)), ["rotation", "translation"])


def test_each_call_of_a_module_has_a_term_in_the_order_of_the_calls():
    block = Net(lambda net, x: net.act(net.conv(net.act(x)) + x), conv=pointwise(), act=nn.Tanh())
    metrics = attribute(nn.Sequential(block, nn.Dropout()), torch.randn(2, 4, 6, 6))
    assert by_layer(metrics, "scale", "depth") == {"0.act": 1, "0.conv": 2, "0.add()": 3, "0.act#2": 4}


def test_a_dense_layer_on_a_flattened_map_gets_the_term_and_not_the_flattening():
    x = torch.randn(2, 4, 6, 6)
    model = nn.Sequential(pointwise(), nn.Flatten(), nn.Linear(144, 5), nn.ReLU(), nn.Linear(5, 3))
    assert_all_in("2", attribute(model, x, "invariant"))
    model = Net(lambda net, x: net.fc(net.a(x).view(-1, 144)), a=pointwise(), fc=nn.Linear(144, 3))
    assert_all_in("fc", attribute(model, x, "invariant"))


@pytest.mark.parametrize("patch", [14, 15, 64])
def test_an_unusual_stride_is_not_mistaken_for_a_usual_one(patch, measure):
    x = torch.randn(1, 1, 4 * patch, 4 * patch)
    for probe in (probes.LieDerivative, probes.LieAttribution):
        try:
            found = measure(probe("scalar", "scalar", motions=["translation"]), nn.AvgPool2d(patch), x)
        except InputError as error:
            assert "Pass stride" in str(error)
        else:
            told = probe("scalar", "scalar", motions=["translation"], stride=patch)
            assert found == measure(told, nn.AvgPool2d(patch), x)


def test_in_three_dimensions_too():
    model = nn.Sequential(nn.Conv3d(1, 2, 1), nn.Conv3d(2, 2, 3, padding=1), nn.Conv3d(2, 1, 1))
    assert_all_in("1", attribute(model, torch.randn(2, 1, 5, 5, 5)))


def test_vectors_in_hidden_layers_rotate():
    def repeat(net, v):
        return net.mix(torch.cat([v, 2 * v], 1))

    mix, x = nn.Conv2d(4, 2, 1, bias=False), torch.randn(2, 2, 6, 6)
    mix.weight.data = torch.tensor([[1.0, 0, 3, 0], [0, 1, 0, 3]])[..., None, None]
    model = nn.Sequential(Net(repeat, mix=mix), nn.Conv2d(2, 2, 1), Net(lambda _, v: 2 * v))
    arguments = {"in_type": "vector", "out_type": "vector", "motions": ["rotation"]}
    assert_all_in("1", attribute(model, x, types={"0.mix": ("vector", "vector")}, **arguments), ["rotation"])
    assert abs(attribute(model, x, **arguments)["attribution/rotation/0.cat()/share"]) > 0.01


def test_layers_that_carry_their_types_need_no_declaration():
    def typed(layer, fields):
        layer.in_type, layer.out_type = (FieldType("c4", kinds) for kinds in fields)
        return layer

    hidden = ["scalar", "vector"]
    lift = typed(Net(lambda _, v: functional.pad(v, (0, 0, 0, 0, 1, 0), value=1.0)), (["vector"], hidden))
    model = nn.Sequential(lift, nn.Conv2d(3, 3, 1), typed(Net(lambda _, h: h[:, 1:]), (hidden, ["vector"])))
    metrics = attribute(model, torch.randn(2, 2, 6, 6), "vector", "vector", motions=["rotation"])
    assert_all_in("1", metrics, ["rotation"])


class Attention(nn.Module):
    def __init__(self, width, fused):
        super().__init__()
        self.qkv, self.softmax, self.out = (
            nn.Linear(width, 3 * width),
            nn.Softmax(-1),
            nn.Linear(width, width),
        )
        self.fused = fused

    def forward(self, tokens):
        q, k, v = self.qkv(tokens).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        else:
            mixed = self.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


def with_tokens(middle, width=6, before=1, after=0, grid=(4, 5)):
    """Pixels as tokens, through `middle`, and back."""

    def forward(net, x):
        assert x.shape[2:] == grid
        patches, extra = net.embed(x).flatten(2).transpose(1, 2), net.extra.expand(len(x), -1, -1)
        tokens = torch.cat([extra[:, :before], patches, extra[:, before:]], 1)
        tokens = net.head(middle(net, tokens))
        return tokens[:, before : tokens.shape[1] - after].mT.unflatten(2, grid)

    return Net(
        forward,
        embed=nn.Conv2d(1, width, 1),
        extra=nn.Parameter(torch.randn(1, before + after, width)),
        position=nn.Parameter(torch.randn(before + grid[0] * grid[1] + after, width)),
        attention=Attention(width, fused=True),
        torchs=nn.MultiheadAttention(width, 2),
        norm=nn.LayerNorm(width),
        head=nn.Linear(width, 2),
    )


@pytest.mark.parametrize(("before", "after"), [(0, 0), (1, 0), (3, 2)])
@pytest.mark.parametrize(
    ("middle", "name"),
    [
        (lambda net, t: t + net.position, "add()"),
        (lambda net, t: t + net.norm(t), "norm"),
        (lambda net, t: t + net.attention(t), "attention.scaled_dot_product_attention()"),
        (lambda net, t: net.torchs(*[t.transpose(0, 1)] * 3)[0].transpose(0, 1), "torchs"),
    ],
)
def test_the_only_inexact_layer_on_tokens_gets_the_whole_attribution(middle, name, before, after):
    model = with_tokens(middle, before=before, after=after)
    tokens = {"token_grid": (4, 5), "prefix_tokens": before, "suffix_tokens": after}
    assert_all_in(name, attribute(model, torch.randn(2, 1, 4, 5), **tokens))


def test_with_as_many_channels_as_tokens_the_tokens_come_first():
    model = with_tokens(lambda net, t: t + net.norm(t), width=20, before=0)
    assert_all_in("norm", attribute(model, torch.randn(2, 1, 4, 5), token_grid=(4, 5)))


def test_written_out_attention_has_the_term_of_the_fused_one():
    model, x = with_tokens(lambda net, t: net.attention(net.norm(t))), torch.randn(2, 1, 4, 5)
    fused = by_layer(attribute(model, x, token_grid=(4, 5), prefix_tokens=1), "scale")
    model.attention.fused = False
    with pytest.warns(UserWarning, match="layers attention.matmul.* share one term"):
        written = by_layer(attribute(model, x, token_grid=(4, 5), prefix_tokens=1), "scale")
    assert list(written.values()) == pytest.approx(list(fused.values()), abs=1e-10)


@pytest.mark.parametrize("tokens", [{}, {"token_grid": (4, 5)}, {"token_grid": (8, 10), "prefix_tokens": 1}])
def test_tokens_that_fit_no_declared_grid_are_refused(tokens):
    with pytest.raises(InputError, match=r"norm gives tokens of shape \(2, 21, 6\).*token_grid"):
        attribute(with_tokens(lambda net, t: net.norm(t)), torch.randn(2, 1, 4, 5), **tokens)


@pytest.mark.parametrize(
    ("kernel", "padding", "size"), [(4, 0, (18, 19)), (8, 0, (20, 48)), (7, 3, (14, 14))]
)
def test_patches_may_overlap_or_leave_pixels_over(kernel, padding, size):
    def of_fixed_size(net, x):
        assert x.shape[2:] == size
        return net.embed(x).flatten(2).mT.tanh().mean(1)

    embed, x = nn.Conv2d(1, 3, kernel, 4, padding), torch.randn(2, 1, *size)
    as_tokens = attribute(Net(of_fixed_size, embed=embed), x, "invariant", token_grid=embed(x).shape[2:])
    as_map = attribute(Net(lambda net, x: net.embed(x).tanh().mean((2, 3)), embed=embed), x, "invariant")
    assert by_layer(as_tokens, "translation") == pytest.approx(
        {name: by_layer(as_map, "translation").get(name, 0) for name in by_layer(as_tokens, "translation")},
        abs=1e-9,
    )


def test_a_declared_crop_keeps_the_stride():
    model = Net(lambda net, x: net.a(x)[..., 2:6, 2:6].tanh().mean((2, 3)), a=pointwise(3))
    border = Net(lambda net, x: net.a(x)[..., 2:-2, 2:-2].tanh().mean((2, 3)), a=model.a)
    x = torch.randn(2, 4, 8, 8)
    shares = by_layer(attribute(model, x, "invariant", token_grid=(4, 4)), "translation")
    assert shares == pytest.approx(by_layer(attribute(border, x, "invariant"), "translation"), abs=1e-9)


def test_a_stride_that_has_to_be_guessed_is_stated():
    model = Net(lambda _, x: nn.functional.avg_pool2d(x, 4).flatten(2).tanh().mean(2))
    with pytest.warns(UserWarning, match="take it to be 4.5 pixels"):
        attribute(model, torch.randn(2, 2, 18, 18), "invariant", token_grid=(4, 4))


def test_a_grid_with_rows_and_columns_swapped_is_refused():
    with pytest.raises(InputError, match="proportions"):
        attribute(with_tokens(lambda _, t: t), torch.randn(2, 1, 4, 5), token_grid=(5, 4), prefix_tokens=1)


def test_windows_are_no_coarser_map():
    def forward(net, x):
        windows = net.a(x).view(len(x), 4, -1, 2, x.shape[3] // 2, 2).permute(0, 2, 4, 3, 5, 1)
        return net.dense(windows).tanh().permute(0, 5, 1, 3, 2, 4).reshape(x.shape)

    model = Net(forward, a=pointwise(), dense=nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="share one term"):
        metrics = attribute(model, torch.randn(2, 4, 8, 8))
    assert_all_in("dense..tanh()", metrics)


def test_layers_on_maps_too_small_to_move_share_one_term():
    chain = [nn.Conv2d(1, 2, 1), nn.MaxPool2d(4), nn.Tanh(), nn.AdaptiveAvgPool2d(1)]
    with pytest.warns(UserWarning, match=r"layers 1\.\.3 share one term.*\(2, 2, 2, 2\)"):
        assert_all_in("1..3", attribute(nn.Sequential(*chain), torch.randn(2, 1, 8, 8), "invariant"))


@dataclass
class Output:
    logits: torch.Tensor
    hidden: torch.Tensor


@pytest.mark.parametrize("container", [Output, dict])
def test_the_logits_of_an_output_object_are_measured(container):
    model = Net(
        lambda net, x: container(hidden=net.a(x), logits=net.b(x).tanh()), a=pointwise(), b=pointwise()
    )
    metrics = attribute(model, torch.randn(2, 4, 6, 6))
    assert_all_in("tanh()", metrics)
    assert list(by_layer(metrics, "scale")) == ["b", "tanh()"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_exact_model_has_no_shares(dtype):
    model, x = nn.Sequential(pointwise(), pointwise()).to(dtype), 100 + torch.randn(2, 4, 9, 9, dtype=dtype)
    for motion in MOTIONS:
        assert by_layer(attribute(model, x), motion) == {"0": None, "1": None}


@pytest.mark.filterwarnings("ignore:The Lie derivative uses finite")
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda net, x: net.a(x.detach()), "no path from the input"),
        (lambda net, x: x + net.a(x).tanh().detach(), "terms miss the Lie derivative"),
    ],
)
def test_a_backward_pass_that_drops_part_of_the_derivative_is_refused(forward, message):
    with pytest.raises(MeasurementError, match=message):
        attribute(Net(forward, a=pointwise()), torch.randn(2, 4, 6, 6))


def test_it_leaves_the_model_as_it_was():
    model = nn.Sequential(pointwise(), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    x, state = torch.randn(2, 4, 6, 6), torch.get_rng_state()
    objective = Objective(model, lambda model, batch: model(batch[0]).sum(), [(x, None)])
    probe = probes.LieAttribution("scalar", "scalar")
    assert probe(objective) == probe.measure(model, x)
    assert model.training and model[1].num_batches_tracked == 0 and torch.equal(state, torch.get_rng_state())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert all(p.grad is None for p in model.parameters()) and objective.passes > 0


@pytest.mark.parametrize(
    "arguments",
    [
        {"token_grid": 14},
        {"token_grid": "14x14"},
        {"token_grid": (14, 0)},
        {"prefix_tokens": 1},
        {"directions": -1},
        {"motions": "rotation"},
        {"types": {"conv": "scalar"}},
    ],
)
def test_bad_arguments_are_refused_at_once(arguments):
    with pytest.raises(InputError, match=r"token_grid|directions|motions|types"):
        probes.LieAttribution(**arguments)
