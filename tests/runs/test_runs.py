import json
import math

import pandas as pd
import pytest
import yaml

from equidyn import InputError, load_runs
from equidyn.runs import RunFolder, read_settings


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path / "sweep" / "a", {"seed": 3, "model": {"name": "cnn", "pool_after": [1]}}, {})
    folder.append(0, 0, {"val/loss": 2.0, "noise/scale": math.nan})
    folder.append(5, 1, {"val/loss": math.inf})
    return folder.path


def test_lines_are_strict_json_with_null_for_what_is_not_finite(folder):
    assert (folder / "metrics.jsonl").read_text().splitlines() == [
        '{"step": 0, "epoch": 0, "val/loss": 2.0, "noise/scale": null}',
        '{"step": 5, "epoch": 1, "val/loss": null}',
    ]


def test_runs_load_as_one_tidy_table_with_their_configs(folder, tmp_path):
    RunFolder(tmp_path / "b", {"seed": 4, "model": {"name": "group"}}, {}).append(1, 0, {"val/loss": 1.0})
    runs = load_runs(tmp_path, folder)  # a run that is named twice counts once
    assert list(runs.columns[:5]) == ["run", "step", "epoch", "metric", "value"]
    assert runs[["model", "seed", "step", "value"]].fillna(-1).to_numpy().tolist() == [
        ["group", 4, 1, 1.0],
        ["cnn", 3, 0, 2.0],
        ["cnn", 3, 0, -1],
        ["cnn", 3, 5, -1],
    ]
    assert runs["model.pool_after"].iloc[-1] == (1,)


def test_an_unfinished_last_line_is_left_out_and_any_other_is_an_error(folder):
    path = folder / "metrics.jsonl"
    path.write_text(path.read_text() + '{"step": 6, "ep')
    with pytest.warns(UserWarning, match="unfinished"):
        assert len(load_runs(folder)) == 3
    path.write_text(path.read_text() + "\n")
    with pytest.raises(InputError, match=r"Line 3 of .* is damaged"):
        load_runs(folder)


def test_what_is_not_a_readable_run_is_refused(folder, tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        load_runs(tmp_path / "nowhere")
    with pytest.raises(InputError, match="There is no run"):
        load_runs(folder / "checkpoints")
    (folder / "meta.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="Upgrade equidyn"):
        load_runs(folder)
    (folder / "meta.json").write_text("{")
    with pytest.raises(InputError, match=r"meta\.json is damaged"):
        load_runs(folder)


def test_linked_runs_are_found_and_a_loop_of_links_ends(folder, tmp_path):
    (tmp_path / "picks").mkdir()
    (tmp_path / "picks" / "best").symlink_to(folder)
    (tmp_path / "picks" / "loop").symlink_to(tmp_path / "picks")
    assert set(load_runs(tmp_path / "picks")["run"]) == {str(tmp_path / "picks" / "best")}


def test_a_sweeps_bookkeeping_and_a_mirrors_files_are_not_runs(folder):
    for inside in (folder.parent / ".jobs" / "0", folder / "wandb" / "files"):
        inside.mkdir(parents=True)
        (inside / "metrics.jsonl").write_text("not ours")
    assert set(load_runs(folder.parent)["run"]) == {str(folder)}


def test_a_run_that_was_killed_while_making_its_folder_hides_no_other(folder):
    stub = RunFolder(folder.parent / "b", {}, {}).path
    (stub / "meta.json").rename(stub / ".training.lock")
    with pytest.warns(UserWarning, match="has not begun"):
        assert set(load_runs(folder.parent)["run"]) == {str(folder)}


def test_lines_of_other_writers_are_read_and_odd_ones_are_named(folder):
    path = folder / "metrics.jsonl"
    path.write_bytes(b'\xef\xbb\xbf{"step": 1, "epoch": 0, "a": NaN, "b": 2}\r\n\r\n')
    assert load_runs(folder)["value"].tolist() == pytest.approx([math.nan, 2], nan_ok=True)
    for odd in ('{"step": 1, "epoch": 0, "a": [1, 2]}', '{"step": null, "epoch": 0}', "[1]", '{"a": 1}'):
        path.write_text(f'{{"step": 0, "epoch": 0, "a": 1}}\n{odd}\n')
        with pytest.raises(InputError, match="Line 2 of"):
            load_runs(folder)


@pytest.mark.parametrize(
    "text",
    [
        "a: &x [1, 2]\nb: {c: *x}\n",
        "# note\n---\na:\n- 1\n- [2, {k: v}]\nb: |\n  c: text\n",
        'a: "one\nb: two"\nc: 3',
        "a: {x: 1,\nb: 2}\n",
    ],
)
def test_a_config_reads_as_yaml_says_and_each_reader_gets_a_copy(folder, text):
    (folder / "config.yaml").write_text(text)
    for _ in range(2):
        config = read_settings(folder)[0]
        assert config == yaml.safe_load(text)
        for section in config.values():
            if isinstance(section, list | dict):
                section.clear()
    assert load_runs(folder).nunique().max() == 3  # every column can be grouped by


def test_a_large_table_shares_its_constant_columns_and_behaves_alike(folder, tmp_path, monkeypatch):
    RunFolder(tmp_path / "b", {"seed": 4, "model": {"name": "cnn"}}, {}).append(1, 0, {"val/loss": 1.0})
    small = load_runs(tmp_path)
    monkeypatch.setattr("equidyn.runs._load._MAX_COPIED_CELLS", 0)
    large = load_runs(tmp_path)[small.columns]
    for table in (small, large):
        table.loc[table["seed"] == 4, ["model", "train_fraction"]] = "mine", 0.5
    pd.testing.assert_frame_equal(large, small, check_dtype=False)
    assert large["model"].tolist() == ["mine", "cnn", "cnn", "cnn"]


def test_the_size_of_the_training_set_is_a_column(folder, tmp_path):
    RunFolder(tmp_path / "b", {}, {"data": {"examples": {"train": 116}}}).append(1, 0, {"val/loss": 1.0})
    assert load_runs(tmp_path)["train_examples"].fillna(-1).tolist() == [116, -1, -1, -1]
