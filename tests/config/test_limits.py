"""Configs past the stated limits are refused at once, and numbers mean what they look like."""

import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from equidyn.cli import main
from equidyn.config import limits as limits
from equidyn.config.compose import read_value, resolve_config
from equidyn.config.hydra_api import interpolate
from equidyn.config.targets import check_trusted
from equidyn.errors import InputError
from equidyn.runs import read_settings
from equidyn.sweep import compose_runs, read_grid, read_launcher

OWN_MODEL = ("model._target_=torch.nn.Identity", "model.name=mine")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_sweep(text):
    Path("sweep.yaml").write_text(text)
    return [config for _, config in compose_runs(read_grid(["sweep.yaml"], []))]


def as_experiment(text):
    Path("own/experiment").mkdir(parents=True, exist_ok=True)
    Path("own/experiment/mine.yaml").write_text(text)
    return resolve_config(["experiment=mine"], [Path("own")])


def as_stored(text):
    Path("config.yaml").write_text(text)
    Path("meta.json").write_text('{"format": 1}')
    return read_settings(Path())[0]


def chain(first, link, length):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{i + 1}: &a{i + 1} {link.replace('*', f'*a{i}')}\n" for i in range(length)
    )


TOO_LARGE = {
    "lists of aliases": (chain("[1, 2]", "[*, *, *]", 40), "over 100,000 values"),
    "merges": (chain("{x: 1}", "{<<: [*, *]}", 60), "over 100,000 values"),
    "a long text, often": (chain("x" * 5000, "[*, *]", 9), "over 1,048,576 characters"),
    "deep through aliases": (chain("1", "[[[*]]]", 20), "over 32 levels"),
    "deep mappings": ("seed: " + "{a: " * 50_000 + "1" + "}" * 50_000, "over 32 levels"),
    "a list in itself": ("seed: &s [1, [*s]]", "&s contains itself"),
    "a huge file": ("#" * (limits.MOST_STORED_BYTES + 1), "MiB"),
}


@pytest.mark.parametrize("read", [as_sweep, as_experiment, as_stored])
@pytest.mark.parametrize("name", TOO_LARGE)
def test_yaml_past_a_limit_is_refused_wherever_it_is_read(read, name):
    text, message = TOO_LARGE[name]
    with pytest.raises(InputError, match=message) as refusal:
        read(text)
    assert ".yaml" in str(refusal.value)


def test_ordinary_aliases_and_merges_work():
    runs = as_sweep("grids:\n- &base {seed: &s 3, batch_size: 2}\n- {<<: *base, batch_size: *s}")
    assert [(run["seed"], run["batch_size"]) for run in runs] == [(3, 2), (3, 3)]
    assert as_stored("a: &a [1]\nb: *a") == {"a": [1], "b": [1]}


def test_a_checkpoints_config_that_shares_its_parts_is_refused():
    shared = [1]
    for _ in range(25):
        shared = [shared] * 4
    with pytest.raises(InputError, match="over 100,000 values"):
        check_trusted({"model": shared}, "last.ckpt", trust=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.x=" + "[" * 900 + "]" * 900], "over 32 levels"),
        (["sweep=" + "int(" * 900 + "1" + ")" * 900], "over 32 levels"),
        (["sweep=" + "${" * 900 + "seed" + "}" * 900], "over 100 references"),
        (["model" + ".x" * 2000 + "=1"], "over 32 levels"),
        (["seed=" + "0" + "9" * 5000], "thousands of digits"),
        (["seed=" + "9" * 5000], "Cannot read the value"),
        (["model.a0=x", *(f"model.a{i + 1}=${{.a{i}}}${{.a{i}}}" for i in range(60))], "characters"),
        (["model.a0=[1]", *(f"model.a{i + 1}=[{f'${{model.a{i}}},' * 49}1]" for i in range(9))], "values"),
        (["model.a=[${model.b}]", "model.b=[${model.a}]"], "circle"),
        (["model.a=${model.b}", "model.b=${model.a}"], "Recursive"),
        (["model.a=${sede}"], "In model.a: Interpolation key 'sede' not found"),
    ],
)
def test_typed_values_and_references_past_a_limit_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        resolve_config([*OWN_MODEL, *arguments])


def test_references_resolve_as_in_omegaconf(monkeypatch):
    monkeypatch.setenv("WHO", "me")
    config = {
        "early": "${copy.list[1]}-${oc.env:WHO}",
        "base": {"n": 3, "which": "n", "list": [1, "${..n}", {"deep": "${base.${base.which}}"}]},
        "copy": "${base}",
        "text": r"\${kept} ${base.n}",
        "unset": ["???"],
        "again": "${text}",
        "chosen": "${oc.select:absent,${base.n}}",
        "made": "${oc.decode:'[1, 2]'}",
    }
    assert interpolate(config) == OmegaConf.to_container(OmegaConf.create(config), resolve=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [mine]", "extends itself"),
        ("sweep: " + "${" * 50 + "seed" + "}" * 50, "over 32 levels"),
        ("seed: !!binary aGk=", "Line 1 of .* only text, numbers"),
        ("seed: " + "9" * 5000, "Line 1 of .* cannot read"),
    ],
)
def test_a_file_that_cannot_be_a_config_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        as_experiment(text)


@pytest.mark.parametrize(
    "text",
    [
        "seed: sort(shuffle(range(0, 1e12, 0.5)))",
        "seed: range(400)\nsubset_seed: range(400)",
        "seed: range(60000)\ngrids: [{model: cnn}, {model: group}]",
        "seed: range(400)\nmodel: cnn\nwhen: {model=cnn: {subset_seed: range(400)}}",
        "grids: [half.yaml, half.yaml]",
    ],
)
def test_too_many_runs_are_refused_however_they_are_written(text):
    Path("half.yaml").write_text("seed: range(60000)")
    with pytest.raises(InputError, match="over 100,000 runs"):
        as_sweep(text)


def test_files_that_name_each_other_many_times_are_refused():
    Path("own/experiment").mkdir(parents=True)
    for i in range(20):
        Path(f"own/experiment/e{i + 1}.yaml").write_text(f"defaults: [e{i}, /experiment@_here_: e{i}]")
    with pytest.raises(InputError, match="over 1,000 files"):
        as_experiment("defaults: [e20]")
    Path("0.yaml").write_text("seed: 1")
    for i in range(20):
        Path(f"{i + 1}.yaml").write_text(f"grids: [{i}.yaml, {i}.yaml]")
    with pytest.raises(InputError, match="over 1,000 files"):
        read_grid(["20.yaml"], [])


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        (["model=relaxed_group"], "model.layer.banks"),
        (["model=scale_group"], "model.layer.scales"),
        ([], "trainer.devices"),
        ([], "data.resolution"),
    ],
)
def test_a_count_may_reach_its_limit_and_not_pass_it(arguments, key):
    most = limits.MOST_COUNTS[key]
    resolve_config([*arguments, f"{key}={most}"])
    with pytest.raises(InputError, match=f"{key} is {most + 1}, and the limit is {most:,}"):
        resolve_config([*arguments, f"{key}={most + 1}"])


def test_counts_are_bounded_in_files_stored_configs_and_launchers(capsys):
    with pytest.raises(InputError, match=r"callbacks\.hessian\.per_decade is"):
        as_experiment("callbacks.hessian.per_decade: 1_000_000_000")
    with pytest.raises(InputError, match=r"trainer\.max_steps is"):
        resolve_config([f"trainer.max_steps={10**400}"])
    with pytest.raises(InputError, match="n_jobs is"):
        read_launcher({"hydra.launcher.n_jobs": str(10**12)})
    stored = resolve_config([])
    stored["model"]["depth"] = 10**5
    as_stored(yaml.safe_dump(stored))
    assert main(["train", "run_dir=.", "resume=true"]) == 2
    assert "model.depth is 100000" in capsys.readouterr().err


def test_the_manual_states_each_limit():
    rows = (Path(__file__).parents[2] / "docs" / "limits.md").read_text("utf-8").splitlines()
    for key, most in limits.MOST_COUNTS.items():
        assert any(f"`{key}`" in row and re.search(rf"\| {most:,} \|", row) for row in rows), key


def test_seeds_with_leading_zeros_are_decimal_in_files_and_typed():
    typed = [config for _, config in compose_runs(read_grid(["seed=001,010,089"], []))]
    assert [config["seed"] for config in typed] == [1, 10, 89]
    assert as_sweep("seed: [001, 010, 089]") == as_sweep("seed: 001,010,089") == typed
    assert [config["seed"] for config in as_sweep("seed: range(08, 010)")] == [8, 9]
    runs = as_sweep("seed: [001, 010]\nwhen: {seed=010: {batch_size: 02}}")
    assert [config["batch_size"] for config in runs] == [8, 2]


@given(st.integers(-(10**9), 10**9), st.integers(1, 14))
def test_padding_changes_no_typed_number(number, width):
    assert read_value("seed", f"{number:0{width}}") == number


SPELLINGS = [
    ("seed", "010", 10),
    ("subset_seed", "0x10", 16),
    ("batch_size", "0o17", 15),
    ("trainer.max_steps", "1_000", 1000),
    ("optimizer.lr", "1e-3", 0.001),
    ("optimizer.decay", "00.5", 0.5),
    ("model.dropout", ".5e-1", 0.05),
    ("trainer.max_time", "00:01:30:00", "00:01:30:00"),
    ("trainer.profiler", "1:30", "1:30"),
    ("callbacks.at_steps", "[001, 010]", [1, 10]),
    ("sweep", "007", "007"),
    ("data_dir", "1.10", "1.10"),
    ("logger.project", "no", "no"),
    ("logger.entity", "2024_01_15", "2024_01_15"),
]


def test_a_value_means_the_same_in_an_experiment_a_sweep_and_on_the_command_line():
    lines = [f"{key}: {text}" for key, text, _ in SPELLINGS]
    configs = [
        resolve_config(["logger=wandb", *(f"{key}={text}" for key, text, _ in SPELLINGS)]),
        as_experiment("\n".join(["defaults: [override /logger: wandb]", *lines])),
        *as_sweep("\n".join(["logger: wandb", *(f"{key}: [{text}]" for key, text, _ in SPELLINGS)])),
    ]
    for config in configs:
        found = [OmegaConf.select(OmegaConf.create(config), key) for key, _, _ in SPELLINGS]
        assert found == [value for _, _, value in SPELLINGS]


def test_a_switch_may_be_yes_and_a_word_stays_a_word():
    config = as_experiment("augment: yes\nsweep: 2024-01-15\nmodel: {_target_: a.B, name: on, no: off}")
    assert (config["augment"], config["sweep"]) == (True, "2024-01-15")
    assert (config["model"]["name"], config["model"]["no"]) == ("on", False)
    assert resolve_config([*OWN_MODEL, "model.subject=007"])["model"]["subject"] == "007"
