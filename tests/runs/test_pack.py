import os
import shutil
import zipfile

import pandas as pd
import pytest

from equidyn import InputError, RunLogger, load_model, load_runs
from equidyn.cli import main
from equidyn.runs import Measurement, RunFolder, pack_runs, read_settings


def add_run(folder, seed):
    run = RunFolder(folder, {"seed": seed, "model": "cnn"}, {"started": f"at {seed}"})
    run.append(1, 0, {"val/loss": 1 / (seed + 3), "noise/scale": None})
    run.record(status="finished")
    (run.checkpoints / "last.ckpt").write_bytes(b"weights")
    return run


@pytest.fixture
def sweep(tmp_path):
    root = tmp_path / "sweep"
    add_run(root / "a,seed=0", 0)
    measurement = Measurement(add_run(root / "deep" / "é b", 1).path, {"callbacks": {"examples": 4}})
    measurement.append(1, 0, {"hessian/eig_1": 2.0})
    measurement.end()
    (root / "csv" / "version_0").mkdir(parents=True)
    (root / "csv" / "version_0" / "metrics.csv").write_text("loss,step\n0.5,0\n")
    (root / ".jobs").mkdir()
    (root / ".jobs" / "a.log").write_text("a job's log")
    (root / "best.pt").write_bytes(b"weights")
    (root / "loop").symlink_to(root)
    (root / "broken").symlink_to(root / "nowhere")
    return root


def test_a_pack_has_every_file_but_the_checkpoints_and_loads_as_its_folder(sweep, capsys):
    assert main(["pack", str(sweep)]) == 0
    assert "3 runs" in (printed := capsys.readouterr().out) and "3 checkpoint" in printed
    pack, loose = sweep.with_suffix(".zip"), load_runs(sweep)
    files = [file for file in sweep.rglob("*") if file.is_file()]
    kept = [file for file in files if file.suffix not in (".ckpt", ".pt", ".lock")]
    with zipfile.ZipFile(pack) as archive:
        packed = {name: archive.read(name) for name in archive.namelist()}
    assert packed == {file.relative_to(sweep).as_posix(): file.read_bytes() for file in kept}

    settings = read_settings(sweep / "a,seed=0")
    shutil.rmtree(sweep)
    expected = loose.assign(run=loose["run"].str.replace(str(sweep), str(pack)))
    for path in (str(pack), pack.parent):
        pd.testing.assert_frame_equal(load_runs(path), expected)
    assert load_runs(f"{pack}/deep")["measurement"].tolist() == [0, 0, 1]
    assert read_settings(f"{pack}/a,seed=0") == settings
    assert main(["report", str(pack), "--out", str(pack.parent / "report")]) == 0


def test_the_same_files_give_the_same_bytes(sweep, tmp_path):
    first = pack_runs(sweep).path.read_bytes()
    shutil.unpack_archive(sweep.with_suffix(".zip"), other := tmp_path / "other")
    for file in filter(os.path.isfile, other.rglob("*")):
        os.utime(file, (1e9, 1e9))
        file.chmod(0o700)
    for _ in range(2):  # the second time, the pack lies in its own folder
        assert pack_runs(str(other), str(other / "all.zip")).path.read_bytes() == first


def test_a_run_beside_its_packed_copy_counts_once_where_it_has_most_values(sweep, tmp_path):
    growing = add_run(sweep / "c", 2)
    pack_runs(sweep)
    growing.append(2, 0, {"val/loss": 0.1})
    shutil.copyfile(pack_runs(sweep, tmp_path / "later.zip").path, tmp_path / "copy.zip")
    loose = load_runs(sweep)
    pd.testing.assert_frame_equal(load_runs(tmp_path), loose)
    shutil.rmtree(sweep)
    assert sorted(load_runs(tmp_path)["value"].dropna()) == sorted(loose["value"].dropna())


def test_packing_again_loses_no_run_and_no_other_file(sweep, tmp_path):
    pack = pack_runs(sweep).path
    add_run(sweep / "c", 2)
    assert pack_runs(sweep).runs == 4
    before = pack.read_bytes()
    shutil.rmtree(sweep / "c")
    with pytest.raises(InputError, match=r"has 1 runs that .* does not hold in full"):
        pack_runs(sweep)
    assert pack.read_bytes() == before
    (tmp_path / "mine.zip").write_text("mine")
    with pytest.raises(InputError, match="is no pack"):
        pack_runs(sweep, tmp_path / "mine.zip")
    with pytest.raises(InputError, match="is a zip file"):
        pack_runs(sweep, tmp_path / "sweep.tar.gz")
    with pytest.raises(InputError, match="There is no run"):
        pack_runs(sweep / ".jobs")


def test_a_damaged_pack_and_a_wrong_path_in_it_are_named(sweep):
    content = (pack := pack_runs(sweep).path).read_bytes()
    with pytest.raises(InputError, match=r"zip/nowhere is not a folder"):
        load_runs(pack / "nowhere")
    at = content.index(b"metrics.jsonl") + 20
    pack.write_bytes(content[:at] + bytes([content[at] ^ 255]) + content[at + 1 :])
    with pytest.raises(InputError, match=r"metrics\.jsonl is damaged"):
        load_runs(pack)
    pack.write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match="nor a whole pack"):
        load_runs(pack)


def test_commands_say_what_a_pack_or_a_users_own_run_lacks(sweep, capsys):
    with RunLogger(sweep / "mine") as logger:
        logger.log_metrics({"loss": 1}, 1)
        with pytest.warns(UserWarning, match="still training"):
            pack = pack_runs(sweep).path
    for path, message in ((pack, f"such as {pack}/a,seed=0"), (pack / "mine", "a program of your own")):
        assert main(["train", "--repeat", str(path)]) == 2
        assert message in capsys.readouterr().err
    for path, message in ((pack / "a,seed=0", "a pack has no checkpoints"), (sweep / "mine", "of your own")):
        assert main(["measure", f"ckpt_path={path}"]) == 2
        assert message in capsys.readouterr().err
        with pytest.raises(InputError, match=message):
            load_model(path)
