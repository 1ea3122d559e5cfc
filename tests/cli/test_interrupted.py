"""Commands that are cut short, and runs that ended on other data than there is today."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from equidyn import InputError, load_runs, plots
from equidyn.cli import main
from equidyn.runs import Measurement

NORMS = ("callbacks=none", "callbacks.norms.enabled=true")
FIELDS = (
    *("experiment=custom", "data=fields", "data.path=flow.npy", "data.axes=tcyx", "callbacks=none"),
    *("model.width=4", "model.depth=2", "trainer.max_steps=2", "trainer.accelerator=cpu"),
    *("trainer.enable_progress_bar=false", "checkpoint_every_n_steps=1"),
)
RUN = "s/model=cnn,seed=0"
DRAWN_DATA = """
import numpy, torch
from equidyn.data import Splits

def seeded(data_dir, **_):
    return Splits(*3 * [torch.utils.data.TensorDataset(torch.randn(8, 2, 8, 8), torch.randn(8, 1, 2, 8, 8))])

def unseeded(data_dir, **_):
    torch.manual_seed(numpy.random.default_rng().integers(2**62))
    return seeded(data_dir)
"""


def save_flow(seed):
    np.save("flow.npy", np.random.default_rng(seed).normal(size=(20, 2, 8, 8)).astype("float32"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("trained"))
        save_flow(0)
        assert main(["train", *FIELDS, f"run_dir={RUN}"]) == 0
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))


def status(file):
    return json.loads(Path(file).read_text())["status"]


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def after_a_line(patch, action):
    append = Measurement.append
    patch.setattr(Measurement, "append", lambda *arguments: (append(*arguments), action()))


def test_a_measurement_that_is_killed_is_not_finished_and_its_command_can_be_run_again(monkeypatch):
    command = ["measure", f"ckpt_path={RUN}", *NORMS, "run_dir=new"]
    with monkeypatch.context() as patch:  # a copy of the folder is what SIGKILL would leave at that moment
        after_a_line(patch, lambda: Path("killed").exists() or shutil.copytree("new", "killed"))
        assert main(command) == 0
    assert status("new/meta.json") == status("new/measurements/1.json") == "finished"
    assert main(command) == 2
    shutil.rmtree("new")
    Path("killed").rename("new")
    assert status("new/meta.json") == status("new/measurements/1.json") == "running"

    assert main([*command, "callbacks.examples=4"]) == 2
    assert main(command) == 0
    with pytest.warns(UserWarning, match="Measurement 1 of new has not finished"):
        runs = load_runs("new")
    assert runs.groupby("measurement")["status"].first().to_dict() == {1: "running", 2: "finished"}


def test_the_rows_of_a_stopped_measurement_do_not_pass_for_the_runs(monkeypatch):
    after_a_line(monkeypatch, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main(["measure", f"ckpt_path={RUN}", *NORMS])
    assert (status(f"{RUN}/meta.json"), status(f"{RUN}/measurements/1.json")) == ("finished", "interrupted")
    with pytest.warns(UserWarning, match="has not finished"):
        runs = load_runs(RUN)
    assert runs.groupby("measurement")["status"].first().to_dict() == {0: "finished", 1: "interrupted"}
    summary = plots.summary(runs).set_index("metric")
    assert summary.loc["val/loss", "n"] == 1 and not summary.filter(like="norm", axis=0)["n"].any()


@pytest.mark.parametrize("failing", ["equidyn.runs.Measurement.append", "os.fsync"])
def test_measure_explains_a_full_disk(failing, monkeypatch, capsys):
    command = ["measure", f"ckpt_path={RUN}", *NORMS, "run_dir=new"]
    with monkeypatch.context() as patch:
        after_a_line(patch, lambda: patch.setattr(failing, full_disk))
        assert main(command) == 1
    assert "No space left on device. Measurement 1 is unfinished. Make room" in capsys.readouterr().err
    assert "finished" not in (status("new/meta.json"), status("new/measurements/1.json"))
    assert main(command) == 0


@pytest.fixture
def runs(monkeypatch):
    """With one figure, which is not drawn."""
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda _, file, **__: Image.new("RGB", (4, 4)).save(file, "png")
    )
    return load_runs(RUN).query("metric == 'val/loss'")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_report_that_fills_the_disk_at_any_file_can_be_run_again(runs, monkeypatch):
    plots.write_report(runs, "out")
    whole, write = contents("out"), Path.write_text
    for failing in range(5):  # the page, three tables, and the page again
        left = iter(range(failing))

        def write_half(path, text, *arguments, left=left, **options):
            is_full = next(left, None) is None
            write(path, text[:10] if is_full else text, *arguments, **options)
            return is_full and full_disk()

        with monkeypatch.context() as patch, pytest.raises(InputError, match="Make room"):
            patch.setattr(Path, "write_text", write_half)
            plots.write_report(runs, "out")
        assert all(whole[name] == found or b"unfinished" in found for name, found in contents("out").items())
        plots.write_report(runs, "out")
        assert contents("out") == whole


@pytest.mark.parametrize("length", [0, 20, 600])
def test_a_torn_page_and_scratch_files_are_replaced(runs, length):
    page = plots.write_report(runs, "out")
    whole = contents("out")
    os.truncate(page, length)
    Path("out/.runs.csv.123.part").touch()
    plots.write_report(runs, "out")
    assert contents("out") == whole


COMMANDS = {
    "resume": ["train", f"run_dir={RUN}", "resume=true"],
    "sweep": ["train", "-m", *FIELDS, "run_dir=s", "seed=0"],
    "slurm": ["train", "-m", *FIELDS, "run_dir=s", "seed=0", "hydra/launcher=submitit_slurm"],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_finished_run_is_passed_over_in_silence_only_on_its_own_data(name, capsys):
    before = Path(RUN, "meta.json").read_bytes()
    save_flow(0)  # a new file with the same values
    assert main(COMMANDS[name]) == 0
    assert "data" not in capsys.readouterr().err
    save_flow(1)
    assert main(COMMANDS[name]) == 2
    assert f"The data has changed: {RUN} ended on" in capsys.readouterr().err
    Path("flow.npy").unlink()
    assert main(COMMANDS[name]) == 0
    assert "its data cannot be read, and so was not compared" in capsys.readouterr().err
    assert Path(RUN, "meta.json").read_bytes() == before


@pytest.mark.parametrize("function", ["seeded", "unseeded"])
def test_data_that_is_drawn_at_random_is_not_taken_to_have_changed(function, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("drawn_data.py").write_text(DRAWN_DATA)
    arguments = [*FIELDS, f"data._target_=drawn_data.{function}", "seed=1"]
    assert main(["train", *arguments, "run_dir=drawn/run"]) == 0
    assert main(["train", "-m", *arguments, "run_dir=drawn", "--dry-run"]) == 0
    assert ("differs each time" in capsys.readouterr().err) == (function == "unseeded")


def test_a_simulation_that_has_changed_is_warned_about(run, capsys):
    folder = run("callbacks=none", "trainer.max_steps=1")
    meta = json.loads((folder / "meta.json").read_text())
    meta["data"]["fingerprint"] = "0" * 64
    (folder / "meta.json").write_text(json.dumps(meta))
    assert main(["train", f"run_dir={folder}", "resume=true"]) == 0
    assert "its data has changed since" in capsys.readouterr().err
