"""Runs that were stored without `data.reader`, and fields in extreme units."""

import json
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest

from equidyn import InputError
from equidyn.config.compose import resolve_config
from equidyn.data import fields
from equidyn.training import as_recorded, train

from .parts import load_splits

FLOW = (np.arange(8 * 2 * 4 * 5).reshape(8, 2, 4, 5) ** 2 % 101).astype(np.float32)
TASK = {"name": "forecast", "inputs": ["vector"]}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def hdf5(values=FLOW, labels="", **attributes):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("u", data=values).attrs.update(attributes)
        for dimension, label in zip(file["u"].dims, labels, strict=False):
            dimension.label = label
    return "a.h5"


def negative_frames():
    np.savez("a.npz", **{f"u_{t - 8}": frame for t, frame in enumerate(FLOW)})
    return "a.npz"


def config_of(path):
    data = {"_target_": "equidyn.data.fields", "path": path, "key": "u*", "task": TASK}
    return {"data": data, "data_dir": "data"}


# The files, and the fingerprints that version 0.1.0 stored for them.
STORED = {
    "has the axes tcxy, and this run read them as tcyx": (
        lambda: hdf5(labels="tcxy"),
        "3cdd7bfa57010e387df5db12b75cc02f2ff7035f418f3c3d42a4d46d3434926b",
    ),
    "has signed frame numbers": (
        negative_frames,
        "27672a830a7b4f1fdfb2a65e13d7b37fba9ebac21cd0d17b96ed4537ba4a5d7f",
    ),
    "unsigned integers": (
        lambda: hdf5((FLOW + 99).astype("u1").view("i1"), _Unsigned="true"),
        "0d9e19997db86d3a8d0ceae7265ee04ce8e8d87310ac7e30905a4cbeb3568d7f",
    ),
    "would be refused for a new run: .*float32": (
        lambda: hdf5(FLOW.astype("f8") + 1e9),
        "051e91a6212356f8c602665097791c322e65dae86de3ce5f07d6713841cc3eda",
    ),
}


@pytest.mark.parametrize("fault", STORED)
def test_a_stored_run_keeps_its_data_to_the_bit_and_is_told_what_was_wrong(fault):
    write, fingerprint = STORED[fault]
    with pytest.warns(UserWarning, match=fault):
        assert load_splits(config_of(write()), {"fingerprint": fingerprint}).fingerprint() == fingerprint


def test_a_stored_run_that_was_right_gets_no_warning_even_if_its_data_has_changed():
    config, meta = (
        config_of(hdf5(labels="tcyx")),
        {"fingerprint": STORED[next(iter(STORED))][1], "examples": {}},
    )
    with warnings.catch_warnings(action="error"):
        assert load_splits(config, meta).fingerprint() == meta["fingerprint"]
        assert as_recorded(config_of(hdf5(-FLOW, "tcyx")), meta) == config


def test_other_data_is_read_in_the_order_that_the_run_recorded():
    config, meta = config_of(hdf5(labels="tcxy")), {"fingerprint": "another", "examples": {}, "axes": "tcyx"}
    with pytest.warns(UserWarning, match="this run read them as tcyx"):
        assert load_splits(config, meta).facts["axes"] == "tcyx"
    assert load_splits(config, meta | {"axes": "tcxy", "reader": 2}).facts["axes"] == "tcxy"


@pytest.mark.filterwarnings("ignore")
def test_a_run_that_was_stored_with_swapped_axes_resumes_to_the_same_metrics():
    keys = (
        "experiment=custom data=fields data.path=a.h5 model.width=4 model.depth=2 batch_size=4 callbacks=none"
    )
    config = resolve_config(
        [*keys.split(), "trainer.max_steps=2", "trainer.val_check_interval=1", "run_dir=r"]
    )
    hdf5()
    run = train(config)
    metrics, meta = (run / "metrics.jsonl").read_text(), json.loads((run / "meta.json").read_text())
    del meta["data"]["reader"]
    (run / "meta.json").write_text(json.dumps(meta | {"status": "interrupted"}))
    hdf5(labels="tcxy")
    with pytest.warns(UserWarning, match="this run read them as tcyx"):
        train(config | {"resume": True})
    last = [json.loads(text.splitlines()[-1]) for text in (metrics, (run / "metrics.jsonl").read_text())]
    assert last[0]["test/rmse"] == last[1]["test/rmse"]
    assert json.loads((run / "meta.json").read_text())["status"] == "finished"


def adapted(task, values, **settings):
    np.save("a.npy", values)
    splits, forecast = fields(Path(), "a.npy", TASK, **settings), task("experiment=custom", "data=fields")
    forecast.adapt_to(splits)
    return forecast.evaluation_scores([part[None] for part in splits.test[0]])


@pytest.mark.parametrize("unit", [1e-27, 1e20])
def test_units_whose_squares_leave_float32_are_refused_and_a_scale_saves_them(task, unit):
    with pytest.raises(InputError, match=r"squares are beyond float32.*data.scale"):
        adapted(task, unit * FLOW)
    scores = adapted(task, unit * FLOW, scale=unit)
    assert scores["persistence_mse"].item() == pytest.approx(np.square(FLOW[7] - FLOW[6]).mean(), rel=1e-5)


@pytest.mark.parametrize("unit", [1e-19, 1e13])
def test_units_near_the_limits_give_the_right_scores(task, unit):
    scores, right = adapted(task, unit * FLOW), unit**2 * float(np.square(FLOW[7] - FLOW[6]).mean())
    assert scores["persistence_mse"].item() == pytest.approx(right, rel=1e-5, abs=0)
    assert 0.1 < scores["loss"] < 10


def test_float32_files_whose_changes_are_a_few_roundings_get_a_warning(task):
    with pytest.warns(UserWarning, match="float32 rounds the predictions"):
        adapted(task, FLOW + np.float32(2e8))
