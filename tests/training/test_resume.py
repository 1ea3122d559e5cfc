"""However a run is stopped, resuming it gives the run that was never stopped."""

import errno
import json
import os
import random
import resource
import shutil
import signal
import time
import zipfile
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from equidyn import InputError, MeasurementError, load_runs
from equidyn.config.compose import resolve_config
from equidyn.files import check_archive
from equidyn.launch import signals as _signals
from equidyn.runs import differences, is_held, read_settings
from equidyn.training import _callbacks, find_checkpoints, measure, train
from equidyn.training._data import TrainingBatches

from .attempts import (
    STEP,
    TEST_STEP,
    VALIDATION_STEP,
    Attempt,
    assert_same_run,
    at_batch,
    checkpoint,
    configured,
    contents,
    finish,
    meta,
    send,
    trap,
)

RELEASED = Path(__file__).parents[1] / "released" / "format_1"
KILL = send(signal.SIGKILL)


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """As in the forked attempts."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = train(configured(tmp_path_factory.mktemp("unbroken")))
    metrics = set(load_runs(folder).dropna(subset="value")["metric"])
    assert {"hessian/eig_1", "noise/trace", "test/loss"} <= metrics
    assert not any(name.startswith("failed/") for name in metrics)
    return folder


@pytest.fixture(scope="module")
def killed_once(unbroken, tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    assert Attempt(configured(folder), lambda: trap(STEP, KILL, at_batch(12))).wait() == -signal.SIGKILL
    assert (meta(folder)["status"], checkpoint(folder)["global_step"]) == ("running", 5)
    return folder


@pytest.fixture
def killed(killed_once, tmp_path):
    """A run that was killed in its seventh step, and whose folder has since been moved."""
    return shutil.copytree(killed_once, tmp_path / "moved")


def test_runs_killed_at_twenty_random_moments_end_as_the_unbroken_one(unbroken, tmp_path):
    """The moments are in processor time, so they spread over the run however busy the machine is."""
    rng, length = random.Random(0), finish(configured(tmp_path / "timed")).cpu_seconds
    kills = runs = 0
    while kills < 20:
        runs += 1
        folder, status = tmp_path / str(runs), None
        while status != 0:
            number = rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
            moment = rng.uniform(0.02, 0.85) * length

            def set_alarm(number=number, moment=moment):
                signal.signal(signal.SIGPROF, lambda *_: os.kill(os.getpid(), number))
                signal.setitimer(signal.ITIMER_PROF, moment)

            attempt = Attempt(configured(folder), set_alarm) if kills < 20 else Attempt(configured(folder))
            status = attempt.wait()
            assert status in (0, -number, 128 + number), attempt.report
            kills += status != 0
        assert_same_run(folder, unbroken)


def test_a_run_survives_a_kill_in_each_of_its_phases(unbroken, tmp_path):
    def onto(name):
        return lambda _, target: Path(target).name == name

    def half_written(path, data, write=Path.write_bytes):
        if "ckpt" not in path.name:
            return write(path, data)
        write(path, data[: len(data) // 2])
        KILL()

    def validating(step):
        return lambda task, *_: task.global_step == step

    traps = [
        lambda: trap("pathlib.Path.replace", KILL, onto("meta.json")),  # while it makes its folder
        lambda: trap("equidyn.probes.GradientNoise.__call__", KILL),  # step 0, before any checkpoint
        lambda: trap("pathlib.Path.replace", KILL, onto("last.ckpt")),  # with best.ckpt ahead of it
        lambda: trap(VALIDATION_STEP, KILL, validating(7)),
        lambda: trap("pathlib.Path.replace", KILL, onto("metrics.jsonl")),  # while it takes lines back
        lambda: setattr(Path, "write_bytes", half_written),
        lambda: trap("equidyn.probes.HessianSpectrum.__call__", KILL, lambda _, loss: loss.step == 9),
        lambda: trap(TEST_STEP, KILL),
        lambda: trap(
            "equidyn.training._record.RunRecord.mark_finished", KILL
        ),  # the test has its line already
    ]
    for number, set_trap in enumerate(traps):
        attempt = Attempt(configured(tmp_path), set_trap)
        assert attempt.wait() == -signal.SIGKILL, (number, attempt.report)
    assert "test/loss" in (tmp_path / "metrics.jsonl").read_text()
    assert_same_run(train(configured(tmp_path)), unbroken)
    assert not list(tmp_path.rglob("*.part")) and not (tmp_path / ".previous.ckpt").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {  # whole epochs, an order that Lightning never reads to its end, and a stop that comes early
            "trainer.max_steps": -1,
            "trainer.max_epochs": 9,
            "trainer.accumulate_grad_batches": 1,
            "trainer.check_val_every_n_epoch": 1,
            "trainer.val_check_interval": 1.0,
            "trainer.precision": "64-true",
            "batch_size": 9,
            "augment": True,
            "checkpoint_every_n_steps": 3,
            "optimizer.schedule": "exponential",
            "early_stopping.patience": 2,
            "early_stopping.min_delta": 100.0,
            "callbacks.every_n_steps": None,
            "callbacks.every_n_epochs": 2,
        },
    ],
    ids=["steps", "epochs"],
)
def test_a_run_interrupted_at_every_step_is_the_unbroken_one(changes, unbroken, tmp_path):
    if changes:
        unbroken = train(configured(tmp_path / "unbroken", changes))
    config, steps = configured(tmp_path / "run", changes), checkpoint(unbroken)["global_step"]
    assert steps == (6 if changes else 9)
    for step in range(1, steps + 1):
        number = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)[step % 3]
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
            trap(STEP, send(number), patch=patch.setattr)
            train(config)
        assert signal.signal(signal.SIGINT, handler) == signal.default_int_handler
        assert stop.value.code == 128 + number  # Lightning alone would exit with 0
        assert (meta(tmp_path / "run")["status"], checkpoint(tmp_path / "run")["global_step"]) == (
            "interrupted",
            step,
        )
    assert_same_run(train(config), unbroken)
    assert [resume["step"] for resume in meta(tmp_path / "run")["resumes"]] == list(range(1, steps + 1))


@pytest.mark.parametrize("batch_size", [3, 4])
def test_the_order_of_the_data_is_that_of_a_plain_loader(batch_size):
    alone = SimpleNamespace(rank=0, size=1, device=torch.device("cpu"))
    ours = TrainingBatches(range(12 + batch_size % 2), batch_size, 7, alone, shuffle=True, start=None)
    plain = DataLoader(ours.dataset, batch_size, shuffle=True, generator=torch.Generator().manual_seed(7))
    for _ in range(3):  # Lightning takes len() batches, and never asks for one more
        assert [b.tolist() for b in islice(ours, len(ours))] == [
            b.tolist() for b in islice(plain, len(plain))
        ]


def test_a_moved_run_keeps_one_last_checkpoint_and_what_measure_added(killed, unbroken, tmp_path):
    measure(find_checkpoints(killed), configured(None), trust=True)
    added = load_runs(killed).query("measurement == 1")[["step", "metric", "value"]].dropna().values.tolist()
    assert added
    train(configured(killed, {"data_dir": str(tmp_path), "trainer.enable_progress_bar": True}))
    assert_same_run(killed, unbroken)
    kept = load_runs(killed).query("measurement == 1")[["step", "metric", "value"]].dropna().values.tolist()
    assert kept == added
    assert find_checkpoints(killed).run_dir == killed


@pytest.mark.parametrize("needed", [False, True], ids=["after the checkpoint", "before it"])
def test_a_torn_line_is_set_aside_and_written_again(killed, unbroken, needed):
    whole = (killed / "metrics.jsonl").read_bytes()
    lines = whole.splitlines(keepends=True)[: checkpoint(killed)["resume"]["mark"][0]]
    torn = b"".join(lines)[:-9] if needed else whole + b'{"step": 8, "ep'
    (killed / "metrics.jsonl").write_bytes(torn)
    with pytest.warns(UserWarning) as said:
        train(configured(killed))
    assert any("unfinished or damaged" in str(warning.message) for warning in said)
    assert meta(killed)["resumes"][0]["step"] == (4 if needed else 5)
    assert torn.splitlines()[-1] in (killed / "set_aside" / "lines.txt").read_bytes()
    assert_same_run(killed, unbroken)


def flip_a_weight(path):
    weight = torch.load(path)["state_dict"]["network.layers.conv1.weight"]
    content = bytearray(path.read_bytes())
    content[content.index(weight.numpy().tobytes())] ^= 1
    path.write_bytes(content)
    assert not torch.equal(torch.load(path)["state_dict"]["network.layers.conv1.weight"], weight)


@pytest.mark.parametrize(("damage", "step"), [("flipped", 4), ("truncated", 4), ("both", 0)])
def test_a_damaged_checkpoint_is_set_aside_for_an_earlier_one(killed, unbroken, damage, step):
    last = killed / "checkpoints" / "last.ckpt"
    if damage == "flipped":
        flip_a_weight(last)
    else:
        os.truncate(last, last.stat().st_size // 2)
    if damage == "both":
        os.truncate(killed / ".previous.ckpt", 0)
    damaged = last.read_bytes()
    with pytest.warns(UserWarning, match=rf"last\.ckpt is damaged, and was moved to .* from step {step}"):
        train(configured(killed))
    assert (killed / "set_aside" / "last.ckpt.1").read_bytes() == damaged
    assert_same_run(killed, unbroken)


def test_no_flipped_bit_of_an_archive_changes_what_it_loads_as(tmp_path):
    path, weights = tmp_path / "file", torch.arange(1.0, 9.0)
    torch.save({"weights": weights}, path)
    whole, noticed = path.read_bytes(), 0
    with zipfile.ZipFile(path) as archive:
        payload = sum(entry.file_size for entry in archive.infolist())
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x10]) + whole[position + 1 :])
        try:
            check_archive(path)
            loaded = torch.load(path)
        except (ValueError, RuntimeError):
            noticed += 1
        else:
            assert torch.equal(loaded["weights"], weights), position
    assert noticed >= payload


def test_a_full_disk_is_explained_and_loses_nothing(killed, unbroken, monkeypatch):
    def limit_files():  # the kernel then cuts the checkpoint short, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)

    before = (killed / "checkpoints" / "last.ckpt").read_bytes()
    attempt = Attempt(configured(killed), limit_files)
    assert attempt.wait() == 1
    assert "Make room, and go on from step 5 with: resume=true" in attempt.report
    assert meta(killed)["status"] == "failed"

    def fill():
        def refuse(*_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", refuse)  # not even meta.json can be written

    trap(STEP, fill, patch=monkeypatch.setattr)
    with pytest.raises(MeasurementError, match="No space left on device"):
        train(configured(killed))
    monkeypatch.undo()
    assert (killed / "checkpoints" / "last.ckpt").read_bytes() == before
    assert_same_run(train(configured(killed)), unbroken)
    assert "error" not in meta(killed)


def test_a_second_process_is_kept_out_while_the_first_lives(unbroken, tmp_path):
    first = Attempt(configured(tmp_path), lambda: trap(STEP, send(signal.SIGSTOP), at_batch(8)))
    os.waitpid(first.pid, os.WUNTRACED)
    try:
        before = contents(tmp_path)
        with pytest.raises(InputError, match="Another process is training"):
            train(configured(tmp_path))
        assert contents(tmp_path) == before
    finally:
        os.kill(first.pid, signal.SIGCONT)
    assert first.wait() == 0
    assert not is_held(tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_another_run_or_other_data_is_refused_by_name(killed, unbroken, tmp_path):
    (tmp_path / "seed").write_text("5")
    for folder in (killed, unbroken):
        before = contents(folder)
        for changes, message in [
            ({"optimizer.lr": 0.5, "seed": 2}, "seed was 0 and is now 2; optimizer.lr was 0.003 and"),
            ({"trainer.limit_val_batches": 0}, "trainer.limit_val_batches was null and is now 0"),
            ({"trainer.devices": 2}, "was 1 and is now 2"),
            ({"data_dir": str(tmp_path)}, "The data has changed"),
            ({"resume": False}, "already holds a run.*Add resume=true"),
        ]:
            with pytest.raises(InputError, match=message):
                train(configured(folder, changes))
        assert contents(folder) == before
    assert train(configured(unbroken)) == unbroken
    assert contents(unbroken) == before
    with pytest.raises(InputError, match="Add run_dir"):
        train(configured(None))


def test_a_run_of_the_first_release_is_recognised_and_refused_if_unfinished(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    stored, facts = read_settings(folder)
    # Its probes had fewer keys. Every other key that it lacks must get its value from `upgrade`.
    typed = "model=relaxed_group model.width=8 model.depth=3 data.resolution=12 resume=true"
    config = resolve_config([*typed.split(), f"run_dir={folder}"])
    config |= {section: stored[section] for section in ("callbacks", "trainer")}
    assert differences(stored, config) == []
    assert train(config) == folder
    (folder / "meta.json").write_text(json.dumps(facts | {"status": "interrupted"}))
    before = contents(folder)
    with pytest.raises(InputError, match="begun by an earlier equidyn"):
        train(config)
    assert contents(folder) == before


def test_a_run_that_cannot_save_in_time_is_marked_and_a_second_ctrl_c_ends_it(killed):
    def slow_probe():
        send(signal.SIGINT)()
        while meta(killed)["status"] == "running":
            time.sleep(0.05)
        send(signal.SIGINT)()
        time.sleep(600)

    def prepare():
        _signals._SAVE_TIMEOUT = _signals._SAME_CTRL_C = 0
        trap("equidyn.probes.GradientNoise.__call__", slow_probe)

    assert Attempt(configured(killed), prepare).wait() == 130
    assert meta(killed)["status"] == "interrupted"
    assert "failed/" not in (killed / "metrics.jsonl").read_text()


def test_a_run_without_validation_is_saved_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(_callbacks, "_MAX_UNSAVED", 0)
    config = configured(tmp_path, {"trainer.limit_val_batches": 0})
    assert Attempt(config, lambda: trap(STEP, KILL, at_batch(4))).wait() == -signal.SIGKILL
    assert checkpoint(tmp_path)["global_step"] == 1
