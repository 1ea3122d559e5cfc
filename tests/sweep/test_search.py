"""Searches with Optuna. In most tests, a formula stands in for training the jobs that SLURM is given."""

import itertools
import math
import signal
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
import yaml
from filelock import FileLock
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from equidyn import load_runs
from equidyn.cli import main
from equidyn.runs import RunFolder, read_stored_yaml
from equidyn.sweep import job_files, read_grid

SEARCH = ("hydra/sweeper=optuna", "optimized_metric=val/loss", "run_dir=s")
RATE = "optimizer.lr=tag(log,interval(1e-4,1e-1))"
SLURM = "hydra/launcher=submitit_slurm"
TEMPLATE = """# @package _global_
defaults:
  - override /hydra/sweeper: optuna
optimized_metric: "val/loss_best"
hydra:
  mode: "MULTIRUN"
  sweeper:
    _target_: hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper
    storage: null
    study_name: null
    n_jobs: 2
    direction: maximize
    n_trials: 2
    sampler: {_target_: optuna.samplers.TPESampler, seed: 1234, n_startup_trials: 10}
"""


def bowl(config):
    return {"val/loss": (math.log10(config["optimizer"]["lr"]) + 2) ** 2}


def study(folder="s"):
    return optuna.load_study(study_name="search", storage=f"sqlite:///{folder}/optuna.db")


def results():
    return yaml.safe_load(Path("s/optimization_results.yaml").read_text())


@pytest.fixture
def nodes(cluster, monkeypatch):
    """Ends the submitted jobs whenever a search waits. `score` gives a config's metrics, or how it fails."""
    nodes = SimpleNamespace(score=bowl, trained=[], signal_after=None)

    def work():
        for file in (file for folder in Path().iterdir() for file in job_files(folder)):
            if (folder := file.parents[1] / file.stem).exists():
                continue
            config = read_stored_yaml(file)["config"]
            if len(nodes.trained) == nodes.signal_after:
                nodes.signal_after = None
                return signal.raise_signal(signal.SIGTERM)
            nodes.trained.append(config)
            if (metrics := nodes.score(config)) == "crash":
                file.with_suffix(".failure").write_text("Out of memory.")
                continue
            run, meta = RunFolder(folder, config, {}), {"status": "finished"}
            if metrics == "diverge":
                meta = {"status": "failed", "diverged": True, "error": "Diverged: Training diverged."}
            else:
                run.append(0, 0, {"val/loss": 100.0})
                run.append(6, 0, metrics)
            run.record(**meta)

    clock = SimpleNamespace(monotonic=itertools.count(step=0.6).__next__, sleep=lambda _: work())
    monkeypatch.setattr("equidyn.sweep._slurm.time", clock)
    monkeypatch.setattr("equidyn.training.check", lambda *_, **__: None)  # the real search below has it
    nodes.work = work
    return nodes


def test_a_search_trains_here_outlives_divergence_and_is_a_sweep_to_report(sweep):
    arguments = (
        *SEARCH,
        "hydra/sweeper/sampler=grid",
        "optimizer.lr=1e30,1e-2,1e-3",
        "hydra.sweeper.n_jobs=3",
    )
    status, output = sweep(*arguments)
    assert status == 0 and "3 of 3 trials have ended" in output and "diverged     trial" in output
    last = load_runs("s").query("metric == 'val/loss' and step == 6").set_index("optimizer.lr")["value"]
    assert results() == {
        "name": "optuna",
        "best_params": {"optimizer.lr": last.idxmin()},
        "best_value": last.min(),
    }
    assert sorted(trial.value for trial in study().trials) == [*sorted(last), math.inf]
    status, again = sweep(*arguments)
    assert status == 0 and "Running" not in again and len(study().trials) == 3


def test_an_interrupted_search_has_the_trials_of_an_unbroken_one(sweep, nodes):
    seeded = ("hydra.sweeper.sampler.seed=0", "hydra.sweeper.sampler.n_startup_trials=4")
    arguments = (*SEARCH, SLURM, RATE, *seeded, "hydra.sweeper.n_trials=6")
    assert sweep(*arguments, "run_dir=whole")[0] == 0
    nodes.trained, nodes.signal_after = [], 3
    status, output = sweep(*arguments)
    assert status == 128 + signal.SIGTERM and "2 of 6 trials have ended" in output
    assert sweep(*arguments, "hydra.sweeper.n_trials=4")[0] == 0
    assert sweep(*arguments)[0] == 0

    broken, whole = ([(t.params["optimizer.lr"], t.value) for t in study(f).trials] for f in ("s", "whole"))
    assert broken == whole and len(set(broken)) == len(nodes.trained) == 6
    assert all(value == (math.log10(rate) + 2) ** 2 for rate, value in broken)
    assert results()["best_value"] == min(value for _, value in broken)
    assert main(["pack", "s"]) == 0 and load_runs("s.zip")["run"].nunique() == 6


def test_without_waiting_each_command_submits_one_batch(sweep, nodes, cluster):
    arguments = (*SEARCH, SLURM, RATE, "hydra.launcher.wait=false", "hydra.sweeper.n_trials=3")
    (cluster / "queue").write_text("1_0 RUNNING\n1_1 PENDING\n")
    assert sweep(*arguments)[0] == sweep(*arguments)[0] == 0
    assert "#SBATCH --array=0-1%2" in (cluster / "1.sh").read_text() and not (cluster / "2.sh").exists()
    nodes.work()
    (cluster / "queue").write_text("2 PENDING\n")
    assert "2 of 3 trials have ended" in sweep(*arguments)[1]
    nodes.work()
    assert "3 of 3 trials have ended" in sweep(*arguments)[1] and not (cluster / "3.sh").exists()


@pytest.mark.parametrize(
    ("outcome", "reason"),
    [
        ({"val/loss": math.inf}, "val/loss is null at step 6. The value was inf."),
        ({"failed/Probe": 1.0}, "from step 0, and the run records failed/Probe after that"),
    ],
)
def test_a_trial_without_a_usable_value_has_failed(sweep, nodes, outcome, reason):
    nodes.score = lambda _: outcome
    status, output = sweep(*SEARCH, SLURM, RATE, "hydra.sweeper.n_jobs=1")
    assert status == 1 and reason in output


def test_failures_stop_a_search_until_their_rate_is_allowed(sweep, nodes):
    nodes.score = lambda config: "crash" if config["batch_size"] == 2 else {"val/loss": config["batch_size"]}
    arguments = (*SEARCH, SLURM, "hydra/sweeper/sampler=grid", "batch_size=range(2,4)")
    status, output = sweep(*arguments)
    assert status == 1 and "Out of memory." in output and "max_failure_rate is 0.0" in output
    assert sweep(*arguments, "hydra.sweeper.max_failure_rate=0.5")[0] == 0
    assert {t.params["batch_size"]: t.value for t in study().trials} == {2: None, 3: 3}


def test_a_search_in_which_all_diverge_has_no_best(sweep, nodes):
    nodes.score = lambda _: "diverge"
    status, output = sweep(*SEARCH, SLURM, RATE, "hydra.sweeper.n_trials=3")
    assert status == 1 and "No trial has a score" in output and len(nodes.trained) == 3
    assert not Path("s/optimization_results.yaml").exists()


def test_a_point_that_is_drawn_again_is_not_trained_again(sweep, nodes):
    assert sweep(*SEARCH, SLURM, "optimizer.lr=0.1,0.001", "hydra.sweeper.n_trials=3")[0] == 0
    assert [trial.value for trial in study().trials] == [1] * 3 and len(nodes.trained) <= 2


def test_several_objectives_give_the_pareto_front(sweep, nodes):
    scores = {2: (1, 1), 3: (2, 3), 4: (3, 2)}
    nodes.score = lambda config: dict(zip("ab", scores[config["batch_size"]], strict=True))
    aims = ("optimized_metric=[a,b]", "hydra.sweeper.direction=[minimize,maximize]")
    assert sweep(*SEARCH, SLURM, *aims, "hydra/sweeper/sampler=grid", "batch_size=2,3,4")[0] == 0
    assert sorted(results()["solutions"], key=str) == [
        {"params": {"batch_size": 2}, "values": [1, 1]},
        {"params": {"batch_size": 3}, "values": [2, 3]},
    ]


def test_the_grammar_gives_the_plugins_distributions(sweep, nodes):
    expected = {
        "optimizer.lr": ("tag(log, interval(1e-4, 1))", FloatDistribution(1e-4, 1, log=True)),
        "model.dropout": ("interval(0,1)", FloatDistribution(0, 1)),
        "model.width": ("tag(log,int(interval(4,16)))", IntDistribution(4, 16, log=True)),
        "model.depth": ("range(2,6,step=2)", IntDistribution(2, 6, step=2)),
        "model.alpha": ("range(0.1,0.3,0.1)", FloatDistribution(0.1, 0.3, step=0.1)),
        "batch_size": ("shuffle(range(2,5))", CategoricalDistribution([2, 3, 4])),
        "model": ("choice(cnn,group)", CategoricalDistribution(["cnn", "group"])),
        "optimizer.momentum": ("null,0.5", CategoricalDistribution([None, 0.5])),
        "logger": ("glob([none,tensor*])", CategoricalDistribution(["none", "tensorboard"])),
        "model.pool_after": ("[],[1]", CategoricalDistribution(["[]", "[1]"])),
    }
    typed = [f"hydra.sweeper.params.{key}={text}" for key, (text, _) in expected.items()]
    assert sweep(*SEARCH, SLURM, *typed, "hydra.sweeper.n_trials=1")[0] == 0
    (trial,), (config,) = study().trials, nodes.trained
    assert trial.distributions == {key: distribution for key, (_, distribution) in expected.items()}
    assert config["model"]["alpha"] in (0.1, 0.2, 0.3) and config["model"]["name"] == trial.params["model"]
    assert config["optimizer"]["lr"] == trial.params["optimizer.lr"]


@pytest.mark.parametrize(
    "space",
    [
        "    params:\n      optimizer.lr: interval(0.001, 0.1)\n      batch_size: choice(2, 4)\n",
        "    search_space:\n      optimizer.lr: {type: float, low: 0.001, high: 0.1}\n"
        "      batch_size: {type: categorical, choices: [2, 4]}\n",
    ],
)
def test_the_templates_file_works_as_it_is(sweep, nodes, space):
    Path("sweep_configs/hparams_search").mkdir(parents=True)
    Path("sweep_configs/hparams_search/mine.yaml").write_text(TEMPLATE + space)
    assert sweep("--config-dir", "sweep_configs", "hparams_search=mine", SLURM, "run_dir=s")[0] == 0
    assert study().trials[0].distributions == {
        "optimizer.lr": FloatDistribution(0.001, 0.1),
        "batch_size": CategoricalDistribution([2, 4]),
    }
    assert results()["best_value"] == 100  # of step 0
    typed = ("hydra/sweeper/sampler=random", "batch_size=8", "--dry-run")
    assert "batch_size" not in sweep("sweep_configs/hparams_search/mine.yaml", *typed)[1]


def test_params_are_a_grid_under_the_basic_sweeper():
    assert read_grid(["hydra.sweeper.params.seed=0,1"], []).runs == [{"seed": "0"}, {"seed": "1"}]


def test_a_function_adds_keys_that_depend_on_others(sweep, nodes):
    Path("my_space.py").write_text(
        "def suggest(cfg, trial):\n"
        "    trial.suggest_float('+optimizer.weight_decay', 0, cfg.optimizer.lr * cfg.model.depth)\n"
    )
    custom = "hydra.sweeper.custom_search_space=my_space.suggest"
    assert sweep(*SEARCH, SLURM, RATE, custom, "hydra.sweeper.n_trials=2")[0] == 0
    assert all(0 < c["optimizer"]["weight_decay"] < 3 * c["optimizer"]["lr"] for c in nodes.trained)


@pytest.mark.parametrize("sampler", ["cmaes", "qmc"])
def test_no_sampler_repeats_its_points_after_resuming(sweep, nodes, sampler):
    arguments = (*SEARCH, SLURM, RATE, f"hydra/sweeper/sampler={sampler}", "hydra.sweeper.sampler.seed=1")
    assert [sweep(*arguments, f"hydra.sweeper.n_trials={count}")[0] for count in (2, 3)] == [0, 0]
    assert len(nodes.trained) == 3


def test_folders_that_share_a_study_keep_their_own_trials(sweep, nodes):
    shared = ("hydra.sweeper.storage=sqlite:///optuna.db", "hydra.sweeper.study_name=search")
    arguments = (*SEARCH, SLURM, RATE, "hydra.sweeper.n_trials=2", "hydra.sweeper.sampler.seed=0")
    assert sweep(*arguments, *shared, "run_dir=first")[0] == sweep(*arguments, *shared)[0] == 0
    assert len({trial.value for trial in study(".").trials}) == 4 and len(job_files(Path("s"))) == 2
    assert results()["best_value"] == study(".").best_value
    status, output = sweep(*arguments)
    assert status == 2 and "no trials of this study" in output


def test_a_folder_keeps_to_one_search(sweep, nodes):
    arguments = (*SEARCH, SLURM, RATE, "hydra.sweeper.n_trials=1")
    status, output = sweep(*arguments, "optimized_metric=val_loss")
    assert status == 2 and "Did you mean 'val/loss'?" in output
    assert sweep(*arguments)[0] == 0 and len(nodes.trained) == 1
    for change, message in {
        "optimized_metric=train/loss": "optimized_metric was val/loss, not train/loss",
        "hydra.sweeper.direction=maximize": "direction was minimize, not maximize",
        "optimizer.lr=interval(0.1,0.2)": "other values of optimizer.lr",
        "batch_size=2,4": "other values of batch_size",
        "batch_size=2": "batch_size was 8 and is now 2",
    }.items():
        status, output = sweep(*arguments, "hydra.sweeper.n_trials=2", change)
        assert status == 2 and message in output
    with FileLock("s/.sweep/search.lock"):
        assert "Another command is searching" in sweep(*arguments)[1]
    assert len(study().trials) == 1


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("hydra/sweeper=optna", "Did you mean 'optuna'?"),
        ("hydra/sweeper=basic", "Add hydra/sweeper=optuna"),
        ("optimized_metric=null", "Say what the search optimises"),
        ("optimized_metric=val/accuracy", "Set hydra.sweeper.direction=maximize"),
        ("hydra.sweeper.ntrials=3", "Did you mean 'hydra.sweeper.n_trials'?"),
        ("hydra.sweeper.n_jobs=0", "whole number from 1"),
        ("hydra.sweeper.direction=minimise", "Did you mean 'minimize'?"),
        ("hydra.sweeper.direction=[minimize,maximize]", "one direction for each metric"),
        ("hydra.sweeper.max_failure_rate=20", "from 0 to 1"),
        ("hydra.sweeper.sampler=random", "hydra/sweeper/sampler=random"),
        ("hydra.sweeper.sampler.n_startup=1", "Did you mean 'n_startup_trials'?"),
        ("hydra.sweeper.study_name=${experiment}", "Write it out"),
        ("hydra/sweeper/sampler=grid", "needs a list or a range"),
        ("optimizer.lr=0.1", "nothing to search"),
        ("optimizer.lr=tag(log,interval(0,1))", "Cannot search optimizer.lr"),
        ("optimizer.lr=tag(log,range(1,3))", "`log` is for an interval"),
        ("optimizer.lrr=interval(0,1)", "Did you mean 'optimizer.lr'?"),
        ("model.depth=interval(2,4)", "int(interval(8,64))"),
        ("model.depth=range(1,4)", "model.depth is 1"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(sweep, nodes, argument, message):
    status, output = sweep(*SEARCH, RATE, argument)
    assert status == 2 and message in output and not Path("s").exists()
