"""The schema gives the defaults, checks the values, upgrades stored configs and writes the table of keys."""

import copy
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import equidyn
from equidyn.config import defaults, differences, is_incidental, upgrade, validate
from equidyn.config.compose import resolve_config
from equidyn.config.yaml_files import config_dir, put
from equidyn.errors import InputError

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released" / "format_1"


def with_key(key, value, **config):
    put(config, key, value)
    return config


@pytest.mark.parametrize(
    ("key", "good", "bad", "message"),
    [
        ("seed", [0, 2**32 - 1], [-1, 2**32, 1.0, True, "1", None], "a whole number from 0 to 4294967295."),
        ("train_fraction", [1, 1e-9], [0, 1.01, float("nan")], "a number above 0 and at most 1."),
        ("optimizer.lr", [1, 1e-300], [0, float("inf"), "1e-3", [1]], "a number above 0."),
        ("optimizer.momentum", [None, 0], [1, -0.1], "a number of at least 0 and below 1, or null."),
        ("trainer.max_steps", [-1, 1, None], [0, -2, 2.5], "a whole number of at least 1, or -1, or null."),
        ("augment", [True, False], [1, "true", None], "true or false."),
        ("model.separable", ["auto", False], [0, "yes"], "auto, or true or false."),
        ("model.pool_after", [[], [1, 2]], [1, ["a"], None], "a list, each entry a whole number."),
    ],
)
def test_a_value_outside_its_type_or_range_is_refused_with_those_allowed(key, good, bad, message):
    for value in good:
        validate(with_key(key, value))
    for value in bad:
        with pytest.raises(InputError) as refusal:
            validate(with_key(key, value))
        assert str(refusal.value) == f"{key} is {value!r}. Set it to {message}"


def test_a_mistyped_choice_and_a_value_in_place_of_a_section_are_refused():
    with pytest.raises(InputError, match=r"Unknown optimizer\.name 'adan'\. Did you mean 'adam'\?"):
        validate({"optimizer": {"name": "adan"}})
    with pytest.raises(InputError, match="optimizer is a section"):
        validate({"optimizer": "sgd"})


def test_a_users_module_checks_the_keys_that_it_is_offered_itself():
    model = {"activation": "mish", "width": [8, 16]}
    validate({"model": model | {"_target_": "nets.Mine"}})
    with pytest.raises(InputError, match=r"model\.width"):
        validate({"model": model})
    with pytest.raises(InputError, match=r"model\.alpha"):
        validate({"model": {"_target_": "nets.Mine", "alpha": -1}})


@pytest.mark.parametrize("arguments", [[], ["logger=wandb", "scale=paper"], ["logger=tensorboard"]])
def test_a_composed_config_is_valid_and_needs_no_upgrade(arguments):
    config = resolve_config(arguments)
    validate(config)
    assert upgrade(config) == config


def test_the_oldest_configs_get_the_values_that_they_were_trained_with():
    """If this fails because a default has changed, give that key a `before`."""
    smoke = {"_target_": "equidyn.data.smoke_plumes"}
    stored = {"model": {"name": "cnn"}, "data": smoke, "callbacks": {}, "logger": {"name": "wandb"}}
    untouched = copy.deepcopy(stored)
    upgraded = upgrade(stored)
    assert stored == untouched
    expected = {
        "": {"loss": None, "augment": False, "train_fraction": 1.0, "subset_seed": 0},
        "model": {"parameters": None, "init": "default", "separable": "auto"},
        "optimizer": {"name": "adam", "momentum": None, "decay": 0.9, "decay_every_n_epochs": 1},
        "early_stopping": {"patience": None, "min_delta": 0.0},
        "callbacks": dict.fromkeys(["every_n_epochs", "per_decade", "at_steps", "at_best", "budget"]),
        "logger": {"figures": True, "checkpoints": True, "timeout": 60},
        "data": {"source": "simulated"},
    }
    for section, values in expected.items():
        assert values.items() <= upgraded.get(section, upgraded).items()
    assert (upgraded["optimizer"]["warmup_steps"], upgraded["callbacks"]["augment"]) == (0, None)
    assert {"dimensions": 2, "frames": 1, "periodic": False}.items() <= defaults("task").items()


def test_no_setting_is_invented_for_a_config_that_was_written_by_hand():
    assert upgrade({"model": "egnn", "seed": 1}) == {"model": "egnn", "seed": 1}
    upgraded = upgrade({"model": {"name": "egnn"}})
    assert "seed" not in upgraded and "width" not in upgraded["model"] and "lr" not in upgraded["optimizer"]


def test_only_keys_that_change_results_tell_two_runs_apart():
    stored = yaml.safe_load((RELEASED / "config.yaml").read_text("utf-8"))
    changed = copy.deepcopy(upgrade(stored))
    assert "augment" not in stored
    for key in ("run_dir", "data.path", "logger.project", "trainer.devices", "checkpoint_every_n_steps"):
        assert is_incidental(key)
        put(changed, key, 7)
    assert differences(stored, changed) == []
    assert differences(stored, changed | {"augment": True}) == ["augment was false and is now true"]


def test_the_table_of_keys_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "config_keys.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "Run: python scripts/config_keys.py"


NEW_KEYS = """
import sys, yaml
sys.meta_path[:] = [finder for finder in sys.meta_path if isinstance(finder, type)]  # no editable install
sys.path.insert(0, ".")
from equidyn.config import differences, upgrade, validate
from equidyn.config.compose import resolve_config
assert not {"hydra", "omegaconf", "torch", "lightning"} & sys.modules.keys()

old = yaml.safe_load(open("old.yaml"))
new = resolve_config([])
assert (new["jitter"], new["optimizer"]["jitter"], new["callbacks"]["jitter"]) == (0.5, 0.5, 0.5)
assert upgrade(old) == new and differences(old, new) == []
assert differences(old, resolve_config(["optimizer.jitter=1"])) == ["optimizer.jitter was 0.5 and is now 1"]
try:
    validate(resolve_config(["task.jitter=-1"]))
except ValueError as error:
    print(error)
"""


def test_a_key_that_is_added_to_the_schema_alone_is_typed_checked_and_upgraded(tmp_path):
    source, package = Path(equidyn.__file__).parent, tmp_path / "equidyn"
    shutil.copytree(source / "config", package / "config")
    shutil.copytree(config_dir(), package / "configs")
    for file in source.glob("*.py"):
        shutil.copy(file, package)
    schema = package / "config" / "schema.py"
    text = schema.read_text("utf-8")
    for first in ("subset_seed: int", "lr: float", "every_n_epochs: int", "inputs: Any"):
        assert text.count(f"    {first}") == 1
        text = text.replace(f"    {first}", f'    jitter: float = key("New", 0.5, least=0)\n    {first}')
    schema.write_text(text, "utf-8")
    (tmp_path / "old.yaml").write_text(yaml.safe_dump(resolve_config([])))
    done = subprocess.run([sys.executable, "-c", NEW_KEYS], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "task.jitter is -1. Set it to a number of at least 0.\n", done.stderr
