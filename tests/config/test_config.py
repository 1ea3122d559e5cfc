import sys
from pathlib import Path

import pytest
import yaml

from equidyn.cli import main
from equidyn.config.compose import resolve_config
from equidyn.config.targets import bind
from equidyn.errors import InputError

EXPERIMENT = """# @package _global_
defaults:
  - quick
  - override /model: group

data_dir: ~/mes données
optimizer:
  lr: 1e-4
"""


@pytest.fixture
def own(tmp_path):
    """Write files into a config folder of the user's, and resolve the arguments with it."""
    folder = tmp_path / "mes réglages (2), ${x}"

    def own(files, *arguments):
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return resolve_config(arguments, [folder])

    own.folder = folder
    return own


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("été.yaml", EXPERIMENT),
        ("été.yaml", EXPERIMENT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("été.yaml", EXPERIMENT.encode("utf-16")),
        ("été.yml", EXPERIMENT.partition("\n")[2].replace("optimizer:\n  lr", "optimizer.lr")),
    ],
    ids=["plain", "mark and CRLF", "UTF-16", "no package line and dotted keys"],
)
def test_an_experiment_as_people_save_it_gives_what_typing_it_gives(own, name, content):
    typed = resolve_config(["model=group", "optimizer.lr=0.0001", "data_dir=~/mes données"])
    assert own({f"experiment/{name}": content}, "experiment=été") == typed | {"experiment": "été"}


def test_own_models_and_data_join_the_groups_and_own_files_come_first(own, monkeypatch, capsys):
    files = {
        "model/mine.yaml": "_target_: nets.Mine\nhidden: [3, 4]\nnested: {a: 1, b: {0: x, c.0: y}}",
        "data/waves.yaml": "data: {_target_: sets.waves, height: 2}\ntask: {name: forecast}",
        "experiment/quick.yaml": "batch_size: 3\ntrainer: {gradient_clip_val: 1}",
    }
    config = own(files, "model=mine", "data=waves", "model.bias=false")
    assert {key: config["model"][key] for key in ("name", "hidden", "bias")} == {
        "name": "mine",
        "hidden": [3, 4],
        "bias": False,
    }
    assert config["model"]["nested"] == {"a": 1, "b": {0: "x", "c.0": "y"}}
    assert (config["data"], config["batch_size"]) == ({"_target_": "sets.waves", "height": 2}, 3)

    monkeypatch.setenv("EQUIDYN_CONFIG_DIR", str(own.folder))
    with pytest.raises(SystemExit):
        main(["--help"])
    assert ", mine, " in capsys.readouterr().out
    assert resolve_config([])["batch_size"] == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("optimizer: {rl: 0.1}", "Unknown key 'optimizer.rl'. Did you mean 'optimizer.lr'?"),
        ("callbacks: {hesian: {k: 1}}", "Did you mean 'callbacks.hessian'?"),
        ("model: group", "override /model: group"),
        ("model: {name: group}", "which this model is not"),
        ("model: {_target_: nets.Mine}", "model.name is cnn, which this model is not"),
        ("model: {layer: {_target_: nets.Mine}}", "model.name is cnn, which this model is not"),
        ("logger: {name: wandb}", "override /logger: wandb"),
        ("scale: paper", "Type scale=..."),
        ("optimizer:\nlr: 0.1", "optimizer is a section"),
        ("callbacks: {hessian: {enabled: 'no'}}", "true or false"),
        ("optimizer: {lr: 1}\noptimizer.lr: 2", "sets optimizer.lr twice"),
        ("optimizer:\n\tlr: 1", "Line 2 of"),
        ("hydra: {sweeper: {params: {seed: '0,1'}}}", "sweep file"),
        ("defaults: [override /model: grup]", "Did you mean 'group'?"),
        ("# é".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_in_a_file_names_the_file_and_the_fix(own, content, message):
    with pytest.raises(InputError) as refusal:
        own({"experiment/mine.yaml": content}, "experiment=mine")
    assert message in str(refusal.value) and "experiment/mine" in str(refusal.value)


@pytest.mark.filterwarnings("error::UserWarning")
def test_no_setting_of_a_file_is_dropped_in_silence(own):
    extended = "defaults: [turbulence]\nmodel.width: 48\ntrainer.max_epochs: 50"
    config = own({"experiment/mine.yaml": extended}, "experiment=mine")
    assert (config["model"]["parameters"], config["trainer"]["max_steps"]) == (None, -1)
    with pytest.warns(UserWarning, match=r"replaces settings of .*wide\.yaml: model\.width is 16\."):
        own({"model/wide.yaml": "defaults: [group]\nwidth: 64"}, "model=wide")
    assert own({}, "model=wide", "model.width=64")["model"]["width"] == 64
    assert own({}, "model=wide", "experiment=mine")["model"]["width"] == 48


def test_a_typed_size_that_a_users_module_does_not_take_is_warned_about():
    module = ["model._target_=torch.nn.Conv2d", "model.name=mine"]
    with pytest.warns(UserWarning, match=r"^model\.width will change nothing for torch\.nn\.Conv2d"):
        resolve_config([*module, "model.width=8", "model.kernel_size=5", "model.group=d4"])


def test_a_config_folder_without_groups_is_refused(own):
    with pytest.raises(InputError, match="has none of the subfolders"):
        own({"mine.yaml": "seed: 1"})


@pytest.mark.parametrize("path", ["r/epoch=1-step=8.ckpt", "a b/é,[1]", "1e3", r"a${oc.env:HOME}\${x}"])
def test_paths_are_taken_as_typed(path):
    config = resolve_config(["experiment=custom", "data=fields", f"data.path={path}", f"data_dir={path}"])
    assert config["data"]["path"] == config["data_dir"] == path


def test_data_that_serves_any_task_lets_it_be_chosen():
    config = resolve_config(["experiment=custom", "data=fields", "task.name=classify"])
    assert config["task"]["name"] == config["data"]["task"]["name"] == "classify"


def test_a_typed_width_lifts_the_budget():
    assert resolve_config(["scale=paper", "model.width=8"])["model"]["parameters"] is None
    assert resolve_config(["model.parameters=900", "model.width=8"])["model"]["parameters"] == 900


@pytest.fixture
def config_to_train(capsys):
    """The config that `equidyn train` prints for these arguments, or its refusal."""

    def config_to_train(arguments):
        status, printed = main(["train", *arguments, "--print-config"]), capsys.readouterr()
        if status:
            raise InputError(printed.err)
        return yaml.safe_load(printed.out)

    return config_to_train


def test_a_stored_config_resumes_as_plain_data_and_needs_trust_for_foreign_code(tmp_path, config_to_train):
    stored = resolve_config(["model=group", "seed=3"]) | {"sweep": "${oc.env:HOME}", "trust": True}
    stored["data"]["_target_"] = "theirs.data"
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    (tmp_path / "meta.json").write_text('{"format": 1}')
    arguments = [f"run_dir={tmp_path}", "resume=true", "data_dir=moved"]
    with pytest.raises(InputError, match=r"asks to import theirs\.data"):
        config_to_train(arguments)
    typed = {"run_dir": str(tmp_path), "resume": True, "data_dir": "moved"}
    assert config_to_train([*arguments, "trust=true"]) == stored | typed
    with pytest.raises(InputError, match="and is now 4"):
        config_to_train([*arguments, "seed=4"])


def test_a_stored_loggers_keys_may_be_typed_and_a_mistyped_folder_starts_nothing(tmp_path, config_to_train):
    arguments = [f"run_dir={tmp_path}", "resume=true", "logger.offline=true"]
    with pytest.raises(InputError, match="holds no run to resume"):
        config_to_train(arguments)
    stored = resolve_config(["logger=wandb", "logger.project=mine"])
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    (tmp_path / "meta.json").write_text('{"format": 1}')
    assert config_to_train(arguments)["logger"] == stored["logger"] | {"offline": True}


def test_a_target_is_found_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("beside_the_command.py").write_text("def answer(a):\n    return a + 1\n")
    assert bind({"_target_": "beside_the_command.answer", "a": 1}, "data")() == 2
