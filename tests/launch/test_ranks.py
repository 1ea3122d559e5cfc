"""A run on several processes. Most are forks, with the variables that torchrun or srun would set."""

import os
import signal

import psutil
import pytest
import torch

from equidyn import InputError, load_runs
from equidyn.launch.ranks import RankInfo, find_rank
from equidyn.training import train

from ..training.attempts import (
    STEP,
    assert_same_run,
    at_batch,
    checkpoint,
    configured,
    launch,
    meta,
    send,
    srun,
    trap,
)

SHORT = {"trainer.max_steps": 5}


@pytest.fixture(scope="module", autouse=True)
def _warm(tmp_path_factory):
    """What a first run imports, the forks need not."""
    train(configured(tmp_path_factory.mktemp("warm"), {"trainer.max_steps": 1}))


def test_two_nodes_train_in_one_fresh_folder_as_one_process_does_at_twice_the_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = SHORT | {"model.norm": "none", "model.dropout": 0, "data.jitter": 0, "callbacks.batch_size": 1}
    statuses, reports = launch(
        configured(None, plain | {"trainer.num_nodes": 2, "batch_size": 2, "resume": False})
    )
    assert statuses == [0, 0], reports
    (folder,) = (tmp_path / "runs").iterdir()
    assert reports == [f"runs/{folder.name}"] * 2
    alone = train(configured(tmp_path / "alone", plain))
    torch.testing.assert_close(checkpoint(folder)["state_dict"], checkpoint(alone)["state_dict"])
    ours, theirs = (
        load_runs(run).query("metric.str.contains('^(?:train|val|test)/')") for run in (folder, alone)
    )
    assert (
        ours[["step", "epoch", "metric"]].values.tolist()
        == theirs[["step", "epoch", "metric"]].values.tolist()
    )
    assert ours["value"].tolist() == pytest.approx(theirs["value"].tolist(), rel=1e-5)


def test_three_ranks_resume_bit_for_bit_after_a_signal_to_one_and_the_death_of_one(tmp_path):
    # With three, the order of a sum matters. The last batch of an epoch has too few examples for them.
    changes = SHORT | {"trainer.devices": 3, "batch_size": 2, "data.count": 14}
    assert launch(configured(tmp_path / "unbroken", changes))[0] == [0, 0, 0]
    folder = tmp_path / "run"
    config = configured(folder, changes)

    statuses, reports = launch(config, {1: lambda: trap(STEP, send(signal.SIGTERM), at_batch(1))})
    assert statuses == [143] * 3, reports
    assert (meta(folder)["status"], checkpoint(folder)["global_step"]) == ("interrupted", 1)
    places = checkpoint(folder)["resume"]["places"]
    assert len({place["torch"].numpy().tobytes() for place in places}) == 3, "each has its own dropout"

    statuses, reports = launch(config, {2: lambda: trap(STEP, send(signal.SIGKILL), at_batch(6))})
    assert statuses == [1, 1, -signal.SIGKILL]
    assert "Another process of the run has gone" in meta(folder)["error"]

    assert launch(config)[0] == [0, 0, 0]
    assert_same_run(folder, tmp_path / "unbroken")


def test_an_error_on_one_rank_ends_all_and_is_recorded(tmp_path):
    def fail():
        raise ValueError("a bad example")

    statuses, _ = launch(configured(tmp_path, {"trainer.devices": 2}), {1: lambda: trap(STEP, fail)})
    assert (statuses, meta(tmp_path)["status"]) == ([1, 1], "failed")
    assert "Process 1 of the run was stopped by ValueError: a bad example" in meta(tmp_path)["error"]


def test_divergence_on_one_rank_ends_all_and_is_marked(tmp_path):
    def spoil():
        torch.nn.functional.silu = lambda x, **_: x * torch.nan

    statuses, reports = launch(configured(tmp_path, {"trainer.devices": 2}), {1: lambda: trap(STEP, spoil)})
    assert statuses == [1, 1]
    assert all("Training diverged" in report for report in reports)
    assert (meta(tmp_path)["status"], meta(tmp_path)["diverged"]) == ("failed", True)


def test_ranks_that_disagree_are_all_refused(tmp_path):
    _, reports = launch(
        configured(tmp_path / "run", {"trainer.devices": 2}), changes=lambda rank: {"seed": rank}
    )
    assert all("seed was 0 and is now 1" in report for report in reports), reports
    assert not list(tmp_path.iterdir())


def test_a_run_starts_its_other_ranks_itself_and_leaves_none_behind(own_code, tmp_path):
    changes = {"trainer.devices": 2, "data": {"_target_": f"{own_code}.waves"}, "task.frames": 2}
    before, variables = set(psutil.Process().children()), set(os.environ)
    folder = train(configured(tmp_path, SHORT | changes))
    assert (meta(folder)["status"], meta(folder)["processes"]) == ("finished", 2)
    assert load_runs(folder).query("metric == 'hessian/eig_1'")["step"].tolist() == [0, 4, 5]
    assert set(psutil.Process().children()) == before
    assert not torch.distributed.is_initialized()
    assert not (set(os.environ) - variables) & {"RANK", "WORLD_SIZE", "MASTER_PORT", "GLOO_SOCKET_IFNAME"}


def test_ranks_follow_srun_and_not_the_batch_script(monkeypatch):
    def rank_of(devices, nodes, variables):
        monkeypatch.setattr(os, "environ", variables)
        try:
            return find_rank(devices, nodes)
        finally:
            monkeypatch.undo()

    assert rank_of(2, 1, {"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}) == RankInfo(starts_others=True)
    assert rank_of(1, 1, srun(4, 2, 1, 1)) == RankInfo()
    assert rank_of(2, 2, srun(4, 2, 1, 1)) == RankInfo(1, 1, False, "n03", 15707)
    assert rank_of(2, 2, srun(2, 2, 1)) == RankInfo(1, 0, True, "n03", 15707)
    for devices, nodes, variables in [(2, 2, {}), (4, 1, srun(2, 1)), (4, 1, srun(4, 2))]:
        with pytest.raises(InputError, match=f"srun --nodes={nodes} --ntasks-per-node={devices}"):
            rank_of(devices, nodes, variables)
