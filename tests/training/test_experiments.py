"""Every experiment with every model. Each file is composed once, since Hydra takes longer than a step."""

import json

import pytest
import torch
from torch.utils.data import default_collate

from equidyn import load_runs
from equidyn.config.compose import resolve_config
from equidyn.config.yaml_files import choices, config_dir, read_yaml
from equidyn.models import build_network
from equidyn.training import check, train

from .parts import build_optimizer, load_splits, task_of

pytestmark = pytest.mark.filterwarnings("ignore:model.parameters is")

MODELS = {name: read_yaml(config_dir() / "model" / f"{name}.yaml")[1] for name in choices()["model"]}
FAMILY = "data.resolution=8 data.length=8 data.rollout=1"
CUBE = "data.resolution=8 data.length=12 data.val_fraction=0.25 data.test_fraction=0.25 data.patch=8"
TINY_DATA = {
    "smoke_rotation": FAMILY,
    "smoke_translation": FAMILY,
    "smoke_scale": FAMILY,
    "turbulence": CUBE,
    "mnist": "",
    "rotated_mnist": "",
}
STUDY = {  # the numbers of parameters that the study gives
    "smoke": dict.fromkeys(MODELS, 600_000),
    "smoke_rotation": dict.fromkeys(MODELS, 500_000),
    "smoke_translation": dict.fromkeys(MODELS, 600_000),
    "turbulence": {"cnn": 132_795, "group": 123_801, "relaxed_group": 130_175},
}
STUDY["smoke_scale"] = STUDY["smoke_translation"]


def with_model(config, name):
    return config | {"model": config["model"] | MODELS[name]}


@pytest.mark.parametrize("experiment", choices()["experiment"])
def test_the_experiment_runs_and_every_model_takes_a_step_downhill(experiment, data_dir, write_idx, tmp_path):
    if "mnist" in experiment:
        write_idx(data_dir := tmp_path / "digits")
    short = "trainer.max_steps=1 trainer.num_sanity_val_steps=0 trainer.enable_progress_bar=false"
    small = "model.parameters=500 model.depth=3 trainer.accelerator=cpu callbacks=none optimizer.lr=1e-5"
    overrides = f"experiment={experiment} {short} {small} {TINY_DATA.get(experiment, 'data.resolution=12')}"
    config = resolve_config([*overrides.split(), f"data_dir={data_dir}", f"run_dir={tmp_path / 'run'}"])
    assert config["experiment"] == experiment
    scores = load_runs(train(config)).set_index("metric")["value"]
    assert scores.notna().all()
    assert ("test_domain/rmse" in scores) == experiment.startswith("smoke_")

    splits = load_splits(config)
    batch = default_collate([splits.train[len(splits.train) - i] for i in (1, 2)])
    for name in MODELS:
        task = task_of(with_model(config, name))
        task.adapt_to(splits)
        before = task.training_scores(batch)["loss"]
        task.penalised_scores(batch)["loss"].backward()
        build_optimizer(task.config["optimizer"], task.network).step()
        assert task.training_scores(batch)["loss"] < before, name


@pytest.fixture(scope="module")
def counts():
    """By model and task sections, which several experiments share."""
    return {}


@pytest.mark.parametrize("experiment", choices()["experiment"])
def test_the_paper_scale_builds_at_the_studys_size(experiment, counts):
    config = resolve_config([f"experiment={experiment}", "scale=paper"])
    check(config, elsewhere=True)
    assert (config["optimizer"]["lr"], config["optimizer"]["weight_decay"]) == (1e-3, 4e-4)
    assert config["data"].get("resolution", 64) == 64
    for name in MODELS:
        sections = with_model(config, name)["model"] | {"width": 1}, config["task"]  # the budget overrules it
        if (key := json.dumps(sections)) not in counts:
            counts[key] = sum(map(torch.numel, build_network(*sections).parameters()))
        if name in STUDY.get(experiment, ()):
            assert counts[key] == pytest.approx(STUDY[experiment][name], rel=0.1), name
