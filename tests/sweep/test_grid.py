from pathlib import Path

import pytest

from equidyn import InputError
from equidyn.sweep import compose_runs, plan_jobs, read_grid

FILE = """
experiment: smoke
model: [cnn, relaxed_group]
seed: range(2)
optimizer: {lr: 1e-3}
model.pool_after: [[]]
hydra/launcher: submitit_slurm
hydra: {launcher: {partition: gpu}}
when:
  model=relaxed_group: {optimizer.lr: 1e-2, model.alpha: [0, 1e-3]}
  model=relaxed_group optimizer.lr=0.001 seed=1: {batch_size: 4}
"""


def plan(*arguments):
    grid = read_grid(arguments, [])
    return {job.folder.name: job for job in plan_jobs(compose_runs(grid), grid.folder)}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("argument", "values"),
    [
        ("seed=range(1,7,2)", ["1", "3", "5"]),
        ("model=glob(*steerable)", ["relaxed_steerable", "steerable"]),
        ("model.pool_after=[1,2],[]", ["[1,2]", "[]"]),
        ("logger.project=é,'b'", ["é", "'b'"]),
        ("data.path=a (1)/é.npy,b.npy", ["a (1)/é.npy", "b.npy"]),
        ("data.path=my data/a.npy, 0.10,'b,c:d'", ["my data/a.npy", "0.10", "'b,c:d'"]),
        ("sweep=a,1.10,007", ["a", "1.10", "007"]),
        ("data_dir=r/epoch=1,step=8", ["r/epoch=1,step=8"]),
    ],
)
def test_values_follow_hydras_grammar_and_paths_are_taken_as_typed(argument, values):
    assert [value for run in read_grid([argument], []).runs for value in run.values()] == values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_each_model_its_own_settings(encoding):
    Path("sweep.yaml").write_text(FILE, encoding, newline="\r\n")
    found = [
        (c["model"]["name"], c["seed"], c["optimizer"]["lr"], c["model"]["alpha"], c["batch_size"])
        for c in (job.config for job in plan("sweep.yaml").values())
    ]
    assert found == [
        *(("cnn", seed, 1e-3, 1e-3, 8) for seed in (0, 1)),
        *(("relaxed_group", seed, 1e-2, alpha, 8 - 4 * seed) for seed in (0, 1) for alpha in (0, 1e-3)),
    ]


def test_typed_keys_replace_the_files():
    Path("rates.yaml").write_text(FILE)
    jobs = plan("rates.yaml", "model=relaxed_group", "seed=5", "model.alpha=0.5")
    assert [(job.config["optimizer"]["lr"], job.config["model"]["alpha"]) for job in jobs.values()] == [
        (1e-2, 0.5)
    ]
    assert read_grid(["rates.yaml"], []).launcher["hydra.launcher.partition"] == "gpu"
    assert read_grid(["rates.yaml", "hydra/launcher=local"], []).launcher == {"hydra/launcher": "local"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: cnn,group\nwhen: {model=grup: {seed: 1}}", "no run has model=grup. Did you mean 'group'?"),
        ("model: cnn,group\nwhen: {modle=group: {seed: 1}}", "Did you mean 'model'?"),
        ("model: cnn,group\nwhen: {model=group: {optimizer.rl: 1}}", "Did you mean 'optimizer.lr'?"),
        ("", "does not hold keys"),
        ("when: [model=cnn]", "needs entries such as"),
        ("seed: 0\nseed: 1", "Line 2 of .* duplicate key seed"),
        ("seed: []", "has no values"),
        ("seed: range(0)", "has no values"),
        ("seed: interval(0,1)", "no list of values"),
        ("seed: range(1000000000)", "over 100,000 runs"),
        ("run_dir: [a, b]", "one folder"),
        ("resume: false", "always resumes"),
        ("model=cnn,group seed=0,1", "does not hold keys"),
    ],
)
def test_a_slip_in_a_sweep_file_is_refused(text, message):
    Path("sweep.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        plan("sweep.yaml")


def test_the_default_folder_stays_as_a_sweep_grows_and_changes_with_its_fixed_values():
    def folder(arguments):
        return read_grid(arguments.split(), []).folder

    first = folder("model=cnn data.level=0,5 batch_size=4")
    assert folder("batch_size=4 model=cnn,group data.level=0,5,9 seed=0,1 hydra/launcher=basic") == first
    assert folder("model=cnn data.level=0,5 batch_size=16") != first
    assert folder("model=cnn,group seed=0,1,2") == Path("runs/sweep-quick")


def test_a_run_keeps_its_folder_and_no_other_config_gets_it():
    Path("s", ".sweep").mkdir(parents=True)
    for job in plan("run_dir=s", "seed=0,1").values():
        job.save(1)
    grown = plan("run_dir=s", "seed=1", "optimizer.lr=3e-3,1e-2", "logger=tensorboard")
    assert list(grown) == ["model=cnn,seed=1", "model=cnn,optimizer.lr=0.01,seed=1"]
    assert list(plan("run_dir=s", "seed=1", "batch_size=4")) == ["model=cnn,seed=1,batch_size=4"]
    assert list(plan("run_dir=s", "seed=1", "trainer.devices=2")) == ["model=cnn,seed=1,trainer.devices=2"]


def test_a_part_of_a_sweep_over_data_folders_finds_its_own_run():
    Path("sweep.yaml").write_text("run_dir: s\ndata_dir: [a, b]")
    Path("s", ".sweep").mkdir(parents=True)
    for job in plan("sweep.yaml").values():
        job.save(1)
    assert list(plan("sweep.yaml", "data_dir=b")) == ["model=cnn,data_dir=b,seed=0"]


def test_only_equal_configs_are_one_run():
    with pytest.warns(UserWarning, match="1 of the runs repeat another"):
        assert len(plan("optimizer.lr=1e-3,0.001")) == 1
    assert len(plan("data=fields", "experiment=custom", "data.path=a/b.npy,a_b.npy")) == 2
    names = plan("logger=wandb", f"logger.project={'x' * 300}1,{'x' * 300}2")
    assert len(names) == 2 and max(map(len, names)) < 200


GRIDS = """
experiment: smoke
augment: false
seed: range(2)
grids:
  - {model: [cnn, group]}
  - {model: cnn, augment: true, seed: 0}
  - more/other.yaml
when:
  model=cnn augment=true: {optimizer.lr: 0.5}
"""


@pytest.fixture
def grids():
    Path("more").mkdir()
    Path("more/other.yaml").write_text("run_dir: its_own\nmodel: deformable\nseed: 7\nbatch_size: 2")
    Path("all.yaml").write_text(GRIDS)


def test_grids_share_the_files_keys_and_a_named_file_keeps_its_own(grids):
    jobs = plan("all.yaml").values()
    found = [
        (c["experiment"], c["model"]["name"], c["seed"], c["augment"], c["optimizer"]["lr"], c["batch_size"])
        for c in (job.config for job in jobs)
    ]
    assert found == [
        *(("smoke", model, seed, False, 3e-3, 8) for seed in (0, 1) for model in ("cnn", "group")),
        ("smoke", "cnn", 0, True, 0.5, 8),
        ("quick", "deformable", 7, False, 3e-3, 2),
    ]
    assert {job.folder.parent for job in jobs} == {Path("runs/all")}


@pytest.mark.filterwarnings("error")
def test_typed_keys_reach_every_grid_and_runs_that_become_equal_count_once(grids):
    Path("all.yaml").write_text(GRIDS.replace("  - more", "  - {model: relaxed_group}\n  - more"))
    found = [
        (c["model"]["name"], c["seed"]) for c in (j.config for j in plan("all.yaml", "model=cnn").values())
    ]
    assert found == [("cnn", 0), ("cnn", 1), ("cnn", 0), ("cnn", 7)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("grids: [all.yaml]", "includes itself"),
        ("grids: [absent.yaml]", "Cannot read absent.yaml"),
        ("grids: {model: cnn}", "needs a list"),
        ("grids: []", "needs a list"),
        ("grids: [{run_dir: here}]", "top of the file"),
        ("grids: [{when: {model=cnn: {seed: 1}}}]", "top of the file"),
        ("seed: 3\ngrids: [more/other.yaml]", "seed would change nothing"),
        ("grids: [{model: cnn}]\nwhen: {model=group: {seed: 1}}", "no run has model=group"),
    ],
)
def test_grids_that_cannot_mean_what_they_say_are_refused(grids, content, message):
    Path("all.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        read_grid(["all.yaml"], [])


def test_when_replaces_a_swept_key_without_repeating_runs(tmp_path):
    file = tmp_path / "seeds.yaml"
    file.write_text("model: [cnn, group]\nseed: range(3)\nwhen:\n  model=group: {seed: range(2)}\n")
    runs = [(run["model"], int(run["seed"])) for run in read_grid([str(file)], []).runs]
    assert runs == [("cnn", 0), ("cnn", 1), ("cnn", 2), ("group", 0), ("group", 1)]
