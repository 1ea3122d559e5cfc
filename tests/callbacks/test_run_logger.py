import copy
import json
import pickle
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, TensorDataset

from equidyn import InputError, ProbeCallback, RunLogger, load_runs
from equidyn.runs import RunFolder, read_settings

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")

CONFIG = {"model": "linear", "seed": 0}
DATA = DataLoader(TensorDataset(torch.linspace(-1, 1, 16).view(8, 2), torch.ones(8, 1)), batch_size=2)


class Regression(L.LightningModule):
    def __init__(self, lr=0.1, stop=None):
        super().__init__()
        self.save_hyperparameters(ignore="stop")
        self.stop, self.layer = stop, torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.constant_(self.layer.weight, 0.5)

    def loss(self, batch):
        return (self.layer(batch[0]) - batch[1]).square().mean()

    def on_train_batch_start(self, *_):
        if self.stop and self.global_step == self.stop[0]:
            raise self.stop[1]

    def training_step(self, batch, _):
        self.log("train_loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch, _):
        self.log_dict({"val_loss": self.loss(batch), "val_weight": self.layer.weight[0, 0]})

    def test_step(self, batch, _):
        self.log("test_weight", self.layer.weight[0, 0])

    def on_train_epoch_end(self):
        self.log("epochs_done", self.current_epoch + 1.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def weight(objective):
    return {"probe/weight": next(objective.model.parameters())[0, 0].item(), "probe/null": None}


def trainer(logger, *callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    options = {"max_epochs": 3, "log_every_n_steps": 1} | quiet | options
    return L.Trainer(logger=logger, callbacks=list(callbacks), **options)


def fit(path, stop=None, ckpt_path=None, config=CONFIG, restart=False, **saving):
    callbacks = (
        ProbeCallback([weight], Regression.loss, every_n_steps=2),
        ModelCheckpoint(None, "{step}", save_top_k=-1, **saving),
    )
    fitted = trainer(RunLogger(path, config, restart=restart), *callbacks, LearningRateMonitor("step"))
    fitted.fit(Regression(stop=stop), DATA, DATA, ckpt_path=ckpt_path)
    return fitted


def values(path):
    return (
        load_runs(path)[["step", "metric", "value"]]
        .fillna(-1)
        .sort_values(["step", "metric"])
        .values.tolist()
    )


def curve(path, metric):
    rows = load_runs(path).query("metric == @metric")
    return list(zip(rows["step"], rows["value"], strict=True))


def files(path):
    return {file: file.read_bytes() for file in path.rglob("[!.]*") if file.is_file()}


def status(path):
    return read_settings(path)[1]["status"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    fit(path := tmp_path_factory.mktemp("unbroken"))
    return path


def test_a_trainers_values_and_its_probes_share_the_count_of_steps_taken(unbroken):
    assert [step for step, _ in curve(unbroken, "train_loss")] == list(range(1, 13))
    assert curve(unbroken, "val_weight") == curve(unbroken, "probe/weight")[2::2]
    assert curve(unbroken, "epochs_done") == [(4, 1), (8, 2), (12, 3)]
    assert np.isnan(curve(unbroken, "probe/null")[0][1])
    first = load_runs(unbroken).iloc[0]
    assert first[["model", "seed", "lr", "status"]].tolist() == ["linear", 0, 0.1, "finished"]
    assert (unbroken / "checkpoints/step=12.ckpt").is_file()


@pytest.mark.parametrize(
    ("error", "ending"),
    [
        (ValueError("bad"), "failed"),
        (KeyboardInterrupt(), "interrupted"),
        (SIGTERMException(), "interrupted"),
    ],
)
def test_a_resumed_run_has_each_value_of_an_unbroken_one_once(unbroken, tmp_path, error, ending, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # after Ctrl+C, Lightning ignores it for good
    saving = {"every_n_train_steps": 4} if ending == "failed" else {}
    with pytest.raises((ValueError, SystemExit)):
        fit(tmp_path, stop=(7, error), **saving)
    meta = read_settings(tmp_path)[1]
    assert (meta["status"], meta.get("error")) == (ending, "ValueError: bad" if ending == "failed" else None)

    fit(tmp_path, ckpt_path=tmp_path / "checkpoints/step=4.ckpt", **saving)
    assert values(tmp_path) == values(unbroken)
    meta = read_settings(tmp_path)[1]
    assert (meta["status"], "error" in meta, [r["step"] for r in meta["resumes"]]) == ("finished", False, [4])
    aside = map(json.loads, (tmp_path / "set_aside/lines.txt").read_text().splitlines())
    assert {row["step"] for row in aside} == {5, 6, 7}


def test_another_run_neither_joins_nor_changes_a_folder(unbroken, tmp_path):
    used = fit(tmp_path).logger
    before = files(tmp_path)
    attempts = [
        partial(fit, tmp_path),
        partial(fit, tmp_path, restart=True),
        partial(fit, tmp_path, ckpt_path=unbroken / "checkpoints/step=4.ckpt"),
        partial(fit, tmp_path, ckpt_path=tmp_path / "checkpoints/step=4.ckpt", config=CONFIG | {"seed": 1}),
        lambda: trainer(used).fit(Regression(), DATA),
        lambda: trainer(RunLogger(tmp_path, CONFIG)).test(Regression(), DATA, verbose=False),
        lambda: RunLogger(tmp_path, CONFIG).log_metrics({"loss": 1}, 13),
    ]
    for attempt in attempts:
        with pytest.raises(InputError, match="left as it is"):
            attempt()
        assert files(tmp_path) == before


def test_folders_of_other_programs_and_of_live_runs_are_refused(tmp_path):
    with pytest.raises(InputError, match="a run of `equidyn train`"):
        RunLogger(RunFolder(tmp_path / "ours", {}, {}).path).log_metrics({"loss": 1}, 0)
    with RunLogger(tmp_path / "live") as logger:
        logger.log_metrics({"loss": 1}, 0)
        with pytest.raises(InputError, match="Another process"):
            RunLogger(tmp_path / "live", restart=True).log_metrics({"loss": 2}, 0)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.yaml").write_text("mine: 1")
    with pytest.raises(InputError, match=r"another program's config\.yaml"):
        RunLogger(tmp_path).log_metrics({"loss": 1}, 0)
    assert (tmp_path / "config.yaml").read_text() == "mine: 1"


def test_restart_begins_an_unfinished_run_again(unbroken, tmp_path):
    with pytest.raises(ValueError, match="bad"):
        fit(tmp_path, stop=(2, ValueError("bad")))
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        fit(tmp_path, config=CONFIG | {"seed": 1}, restart=True)
    with pytest.raises(InputError, match="already holds a run"):
        fit(tmp_path, config={"model": "linear"}, restart=True)
    fit(tmp_path, restart=True)
    assert values(tmp_path) == values(unbroken)


def test_a_tuner_and_evaluations_around_a_fit_stay_in_its_run(tmp_path):
    path, module = tmp_path / "run", Regression()
    own = trainer(RunLogger(path), ModelCheckpoint(None, "{step}", save_top_k=-1), default_root_dir=tmp_path)
    own.validate(module, DATA, verbose=False)
    Tuner(own).lr_find(module, DATA, num_training=3, update_attr=False)
    own.fit(module, DATA, DATA)
    own.test(module, DATA, verbose=False)
    own.logger.log_metrics({"score": 1.0})
    later = trainer(RunLogger(path), enable_autolog_hparams=False)
    later.test(Regression(), DATA, ckpt_path=path / "checkpoints/step=4.ckpt", verbose=False)

    weights = dict(curve(path, "val_weight"))
    assert list(weights) == [0, 4, 8, 12]
    assert curve(path, "test_weight") == [(12, weights[12]), (4, weights[4])]
    assert curve(path, "score") == [(12, 1.0)]
    assert len(curve(path, "train_loss")) == 12
    assert load_runs(path).iloc[0][["model", "status"]].tolist() == ["Regression", "finished"]


def test_a_module_that_steps_its_optimiser_unseen_has_its_batches_counted(tmp_path):
    class Manual(Regression):
        def training_step(self, batch, index):
            (optimizer := self.optimizers(use_pl_optimizer=False)).zero_grad()
            super().training_step(batch, index).backward()
            optimizer.step()

    (module := Manual()).automatic_optimization = False
    trainer(RunLogger(tmp_path), max_epochs=1).fit(module, DATA)
    assert [step for step, _ in curve(tmp_path, "train_loss")] == [1, 2, 3, 4]


def loop(path, steps, state=None, config=CONFIG):
    states = {}
    with RunLogger(str(path), config) as logger:
        if state is not None:
            logger.load_state_dict(state)
        for step in steps:
            logger.log_metrics({"loss": 1 / step}, step)
            states[step] = logger.state_dict()
    return states


def test_a_loop_resumes_from_its_state_but_not_from_an_abandoned_branch(tmp_path):
    torch.save(loop(tmp_path / "run", range(1, 6)), tmp_path / "states.pt")
    states = torch.load(tmp_path / "states.pt", weights_only=True)
    with pytest.warns(UserWarning, match="epochs was None and is now 9"):
        loop(tmp_path / "run", [2, 3, 6], states[2], CONFIG | {"epochs": 9})
    assert curve(tmp_path, "loss") == [(step, 1 / step) for step in (1, 2, 3, 6)]
    with pytest.raises(InputError, match="no longer has the lines"):
        loop(tmp_path / "run", [5], states[4])
    assert status(tmp_path / "run") == "finished"
    loop(tmp_path / "branch", [5], states[4])
    assert read_settings(tmp_path / "branch")[1]["first_step"] == 4


def test_a_failure_before_the_first_value_is_recorded_and_does_not_block_the_folder(tmp_path):
    with pytest.raises(ZeroDivisionError):
        loop(tmp_path, [0])
    assert status(tmp_path) == "failed"
    loop(tmp_path, [1])
    assert status(tmp_path) == "finished"


def test_any_number_is_kept_under_any_name(tmp_path):
    names = ["measurement", "step", "value", "a b/$c$ <é>", 'q"\n']
    with RunLogger(tmp_path) as logger, pytest.warns(UserWarning, match="'note' is left out"):
        logger.log_metrics(dict.fromkeys(names, 2) | {"epoch": 3.0, "note": "text"}, np.int64(7))
        ones = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
        logger.log_metrics({"step": 8, "eig": ones, "one": ones[:1], "in": {"ner": True}, "no": None})
    expected = [[7, name, 2] for name in names] + [
        [8, name, 1] for name in ("eig_0", "eig_1", "one", "in/ner")
    ]
    assert values(tmp_path) == sorted([*expected, [8, "no", -1]])
    assert load_runs(tmp_path)[["epoch", "measurement"]].drop_duplicates().values.tolist() == [[3, 0]]


def test_any_config_becomes_plain_data_that_is_the_same_for_each_seed(tmp_path):
    @dataclass
    class Model:
        name: str = "egnn"
        sizes: tuple = (np.int64(1), 2)

    for seed in (0, 1):
        objects = {"act": torch.nn.ReLU, "thing": object(), "net": torch.nn.Sequential(torch.nn.Linear(1, 1))}
        config = Namespace(
            model=Model(), seed=seed, metric="mae", data=Path("x"), dtype=torch.half, **objects
        )
        loop(tmp_path / str(seed), [1], config=config)
    runs = load_runs(tmp_path)
    assert set(runs.columns[runs.nunique() > 1]) == {"run", "seed"}
    shown = runs.iloc[0][["model", "model.sizes", "config.metric", "metric", "data", "dtype", "act"]]
    assert shown.tolist() == ["egnn", (1, 2), "mae", "loss", "x", "torch.float16", "ReLU"]
    assert "model.init" not in runs  # the defaults of equidyn's own models are not this one's
    with pytest.raises(InputError, match="config must be a dict"):
        RunLogger(tmp_path, "config.yaml")


def test_only_rank_zero_writes_and_a_parent_reports_its_spawned_processes(tmp_path, monkeypatch):
    parent = RunLogger(tmp_path / "run", CONFIG)
    child = pickle.loads(pickle.dumps(parent))
    child.log_metrics({"loss": 1}, 1)
    copy.deepcopy(child)
    del child  # as when its process dies
    parent.finalize("failed")
    assert status(tmp_path / "run") == "failed"

    monkeypatch.setenv("RANK", "1")
    loop(tmp_path / "other", [1])
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("steps", [[None, None, None], [0, 1, 0, 1]])
def test_a_loop_whose_step_does_not_advance_is_warned_once(steps, tmp_path):
    with pytest.warns(UserWarning, match="take only the last") as seen, RunLogger(tmp_path, CONFIG) as logger:
        logger.log_metrics({"other": 1.0}, 0)
        for step in steps:
            logger.log_metrics({"loss": 1.0}, step)
    assert len(seen) == 1 and "'loss'" in str(seen[0].message)
