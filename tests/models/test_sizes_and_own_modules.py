"""A parameter budget, a module of the user's own, and loading either."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from equidyn import InputError, load_model
from equidyn.models import build_network, import_escnn
from equidyn.runs import FORMAT

pytestmark = pytest.mark.filterwarnings("ignore:mine.Net gets")


class Net(nn.Sequential):
    def __init__(self, outputs, width=1):
        super().__init__(nn.Conv2d(2, width, 1), nn.Tanh(), nn.Conv2d(width, outputs, 1))


class Spectral(nn.Module):
    """Complex and float64 tensors, in the state dict and outside it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 4, 4, dtype=torch.complex64))
        self.register_buffer("gain", torch.randn(4, dtype=torch.float64))
        self.register_buffer("ik", 1j * torch.arange(4), persistent=False)
        self.register_buffer("third", torch.full([4], 1 / 3, dtype=torch.float64), persistent=False)

    def forward(self, x):
        return torch.fft.ifft2(torch.fft.fft2(x) * self.weight * self.ik).real * self.gain * self.third


def namesake(kernel_size=5, dropout=0.0, activation=nn.ReLU, alpha=2):
    return nn.Sequential(nn.Conv2d(2, 2, kernel_size), activation(), nn.Dropout(dropout), nn.ELU(alpha))


def steerable():
    escnn = import_escnn()
    space = escnn.gspaces.rot2dOnR2(4)
    vector = escnn.nn.FieldType(space, [space.irrep(1)])
    return escnn.nn.R2Conv(vector, vector, 3, padding=1)


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    mine = SimpleNamespace(Net=Net, steerable=steerable, lazy=lambda: nn.LazyConv2d(2, 1), number=lambda: 1)
    mine.namesake, mine.Spectral = namesake, Spectral
    monkeypatch.setitem(sys.modules, "mine", mine)


@pytest.fixture
def saved(tmp_path):
    def saved(model, config):
        state = {f"network.{name}": value for name, value in model.state_dict().items()}
        torch.save({"format": FORMAT, "config": config, "state_dict": state}, tmp_path / "a.ckpt")
        return tmp_path / "a.ckpt"

    return saved


@pytest.mark.parametrize("name", ["cnn", "group", "relaxed_translation", "relaxed_scale_group"])
def test_a_budget_picks_the_width(build, name):
    model = build(name, "c4", "forecast", match="parameters", parameters=20_000, depth=4)
    assert model.describe()["parameters"] == pytest.approx(20_000, rel=0.03)


def test_at_matched_widths_the_budget_is_the_plain_models(build):
    plain, strict = (build(name, "c4", "forecast", parameters=6_000).describe() for name in ("cnn", "group"))
    assert plain["hidden_channels"] == strict["hidden_channels"] == [24, 24]
    assert plain["parameters"] == 24 * 24 * 9 + 2 * 24 * 2 * 9 + 2 * 24


def test_a_budget_that_no_width_comes_near_is_not_missed_in_silence(build):
    with pytest.warns(UserWarning, match="model.parameters is 100, but"):
        build("group", match="parameters", parameters=100)


def test_relaxed_translations_in_3d_leave_a_small_budget_to_the_filters(build):
    model = build("relaxed_translation", match="parameters", parameters=3_300, depth=4)
    assert model.describe()["hidden_channels"] == [2, 2, 2]


def test_a_users_own_defaults_are_not_replaced_or_kept_in_silence(build):
    with pytest.warns(UserWarning, match="mine.namesake") as caught:
        layers = build("cnn", "c4", "forecast", _target_="mine.namesake", alpha=7).layers
    assert (layers[0].kernel_size, type(layers[1]), layers[3].alpha) == ((3, 3), nn.ReLU, 2)
    replaced, withheld = (str(warning.message) for warning in caught)
    assert replaced.endswith("gets model.kernel_size=3 in place of its default 5.")
    assert "model.activation, model.alpha." in withheld


def test_a_users_module_gets_its_own_keys_and_the_shared_ones_it_names(build):
    model = build("cnn", "c4", "forecast", _target_="mine.Net", outputs=2, width=7)
    assert model.describe() == {"parameters": 5 * 7 + 2, "hidden_channels": []}
    assert (model.convolutions, model.penalty("l1")) == ([], None)
    assert (
        build("cnn", "c4", "forecast", _target_="mine.Net", outputs=2, parameters=503).layers[0].out_channels
        == 100
    )


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("forecast", {"outputs": 1}, r"gave \(3, 1, 4, 4\). Make it give \(3, 2, 4, 4\)"),
        ("classify", {"outputs": 2, "task_keys": {"inputs": ["vector"]}}, r"Make it give \(3, 3\)"),
        ("forecast", {"output": 2}, "Did you mean 'outputs'"),
        ("forecast", {}, "missing a required argument: 'outputs'"),
        ("forecast", {"outputs": 2, "init": "equivariant"}, "cannot set the filters"),
        ("forecast", {"_target_": "mine.lazy"}, "lazy layers"),
        ("forecast", {"_target_": "mine.number"}, "Name a torch.nn.Module"),
        ("forecast", {"_target_": "mine.lazy", "parameters": 9}, "no argument of that name"),
    ],
)
def test_a_module_that_does_not_fit_is_refused(build, task, settings, message):
    with pytest.raises(InputError, match=message):
        build("cnn", "c4", task, **{"_target_": "mine.Net", **settings})(torch.randn(3, 2, 4, 4))


@pytest.mark.parametrize(
    ("name", "group", "settings"),
    [
        ("relaxed_group", "icosahedral", {"task_keys": {"periodic": True}}),
        ("steerable", "octahedral", {"norm": "batch"}),
        ("cnn", "octahedral", {"init": "equivariant"}),
        ("relaxed_translation", "c4", {"match": "parameters", "parameters": 4_000}),
        ("relaxed_scale_group", "c4", {"width": 6}),
    ],
)
def test_every_kind_of_model_loads_as_it_was_saved(sections, shake, saved, name, group, settings):
    config = sections(name, group, **settings)
    model = shake(build_network(**config)).eval()
    x = torch.randn(1, model.in_type.size, *[2] * model.in_type.group.dim)
    assert torch.equal(load_model(saved(model, config))(x), model(x))


@pytest.mark.filterwarnings("ignore:Complex modules")
@pytest.mark.parametrize("precision", ["as built", "double", "double and complex128"])
def test_every_tensor_loads_in_the_dtype_it_was_trained_in(sections, saved, precision):
    config, x = sections("cnn", "c4", "forecast", _target_="mine.Spectral"), torch.randn(1, 2, 4, 4)
    model = build_network(**config)
    if precision != "as built":
        model, x = model.double(), x.double()
    if precision == "double and complex128":
        model.layers.weight.data = torch.randn(2, 4, 4, dtype=torch.complex128)
    loaded = load_model(saved(model, config), trust=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize("training", [True, False])
def test_a_users_escnn_module_loads_from_either_mode_if_trusted(sections, shake, saved, training):
    config, x = sections("cnn", "c4", "forecast", _target_="mine.steerable"), torch.randn(1, 2, 4, 4)
    model = shake(build_network(**config)).train(training)
    assert torch.equal(load_model(saved(model, config), trust=True)(x), model(x))


@pytest.mark.parametrize("key", ["_target_", "layer"])
@pytest.mark.parametrize(
    "target",
    ["mine.Net", "equidyn.models._build.nn.Linear", "equidyn.load_model", "equidyn.models.load_model"],
)
def test_a_checkpoint_cannot_ask_for_other_code_or_grant_itself_trust(sections, build, saved, key, target):
    config = sections("cnn", "c4", **{key: target if key == "_target_" else {"_target_": target}})
    with pytest.raises(InputError, match="pass trust=True"):
        load_model(saved(build("cnn", "c4"), config | {"trust": True}))


def test_weights_that_no_longer_fit_the_code_are_explained(sections, build, saved):
    with pytest.raises(InputError, match="do not fit the model"):
        load_model(saved(build("cnn", "c4"), sections("cnn", "c4", width=5)))
