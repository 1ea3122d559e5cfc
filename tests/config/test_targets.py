import sys

import pytest

from equidyn.config.targets import check_trusted
from equidyn.errors import InputError


@pytest.mark.parametrize(
    "target",
    [
        "their_module.Net",
        "equidyn_plugin.models.Net",
        "equidyn.provenance.subprocess.run",
        "equidyn.models._build.torch.load",
        "equidyn.models:PlainConv.__init__",
        "equidyn.models.PlainConv.mro",
        "equidyn.models.load_model",  # it takes trust=True
        "equidyn.probes.Metrics",  # an alias of dict
        "${oc.env:TARGET}",
        ["their_module.Net"],
    ],
)
def test_a_stored_target_outside_equidyn_needs_trust_from_the_caller(target):
    for config in ({"model": {"_target_": target}}, {"model": {"parts": [{"_target_": target}]}}):
        with pytest.raises(InputError, match=r"a.ckpt asks to import .* \(in model\..*add trust=true"):
            check_trusted(config | {"trust": True}, "a.ckpt", False)
        check_trusted(config, "a.ckpt", True)
    assert "their_module" not in sys.modules


def test_only_the_typed_target_is_excused():
    config = {
        "data": {"_target_": "equidyn.data.smoke_plumes"},
        "model": {"_target_": None, "layer": {"_target_": "equidyn.models.GroupConv"}},
        "callbacks": {"own": {"_target_": "equidyn.probes.Sharpness"}, "mine": {"_target_": "mine.Probe"}},
    }
    check_trusted(config, "a.ckpt", False, typed=["callbacks.mine._target_"])
    with pytest.raises(InputError, match=r"import mine\.Probe"):
        check_trusted(config, "a.ckpt", False, typed=["callbacks.own._target_"])
