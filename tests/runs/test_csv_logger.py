import enum
import math
from argparse import Namespace
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger

from equidyn import InputError, load_runs, plots

TEXT = "epoch,step,train_loss,val_loss\n0,0,1.5,\n0,1,,0.25\n,2,nan,\n1,3,1e-3,\n"
VALUES = [
    [0, 0, "train_loss", 1.5],
    [1, 0, "val_loss", 0.25],
    [2, 0, "train_loss", -1],
    [3, 1, "train_loss", 1e-3],
]


class Norm(enum.Enum):
    BATCH = "batch"


@dataclass
class Sizes:
    width: int = 8


def values(folder):
    return load_runs(folder)[["step", "epoch", "metric", "value"]].fillna(-1).values.tolist()


def written(folder, text):
    (folder / "version_0").mkdir(exist_ok=True)
    (folder / "version_0" / "metrics.csv").write_bytes(text.encode())
    return folder


NAMES = st.sampled_from(["loss", "val/a b", 'q"u,o\nte', "é", "measurement", "value", "NA"])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.dictionaries(NAMES, st.floats(), min_size=1), min_size=1, max_size=5))
def test_every_value_that_the_logger_got_comes_back_to_the_bit(tmp_path_factory, lines):
    logger = CSVLogger(tmp_path_factory.mktemp("logs"))
    for step, line in enumerate(lines):
        logger.log_metrics(line, step)
        logger.save()
    expected = [
        [step, 0, name, value if math.isfinite(value) else -1]
        for step, line in enumerate(lines)
        for name, value in sorted(line.items())
    ]
    assert values(logger.save_dir) == expected


def test_versions_are_seeds_of_their_loggers_name_whatever_the_hyperparameters_hold(tmp_path):
    for name, seed in ((name, seed) for name in ("cnn", "egnn") for seed in (0, 1)):
        logger = CSVLogger(tmp_path, name)
        hparams = {"seed": np.int64(seed), "lr": np.float32(0.5), "shape": (1, 2), "data": Path("/a/b")}
        hparams |= {"act": torch.nn.ReLU, "args": Namespace(depth=2, norm=Norm.BATCH), "sizes": Sizes()}
        hparams |= {"order": OrderedDict(a=1), "opt": partial(torch.optim.SGD, lr=0.1), "set": {2, 1}}
        hparams |= {"loss": torch.nn.MSELoss(), "mean": torch.ones(2), "std": np.ones(2), "type": torch.half}
        logger.log_hyperparams(hparams | {"device": torch.device("cpu"), "net": torch.nn.Linear(40, 40)})
        logger.log_metrics({"val/loss": seed + len(name)}, 0)
        logger.save()
    runs = load_runs(tmp_path)
    expected = {"model": "cnn", "seed": 0, "lr": 0.5, "shape": (1, 2), "data": "/a/b", "act": "ReLU"}
    expected |= {"args.depth": 2, "args.norm": "batch", "sizes.width": 8, "order.a": 1, "set": (1, 2)}
    assert runs.iloc[0][list(expected)].to_dict() == expected
    assert set(runs.columns[runs.nunique() > 1]) == {"run", "value", "model", "seed"}
    assert {label: len(seeds) for label, seeds in plots.Comparison(runs).groups.items()} == {
        "cnn": 2,
        "egnn": 2,
    }


def test_a_tag_in_the_hyperparameters_runs_no_code(tmp_path):
    made = tmp_path / "made"
    (written(tmp_path, TEXT) / "version_0/hparams.yaml").write_text(
        f"a: !!python/object/apply:os.mkdir [{made}]"
    )
    assert load_runs(tmp_path)["a"][0] == str(made) and not made.exists()


SAVED = {
    "as written": TEXT,
    "Windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "no last newline": TEXT.rstrip(),
    "spaces and empty rows": TEXT.replace(",", ", ") + ",,,\n\n",
    "semicolons": TEXT.replace(",", ";"),
    "tabs and capitals": TEXT.replace("epoch,step", "Epoch,Step").replace(",", "\t"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_an_empty_cell_is_no_value_and_nan_is_a_null(tmp_path, text):
    assert values(written(tmp_path, text)) == VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("My run\n" + TEXT, "The first line"),
        (TEXT.replace("val_loss", "train_loss"), "each column once"),
        (TEXT.replace("0.25", '"0,25"'), "Line 3 .* has '0,25' for val_loss"),
        (TEXT.replace("1.5", "n/a"), "Line 2 .* has 'n/a' for train_loss"),
        (TEXT.replace("0,1,,", "0,,,"), "Line 3 .* has no whole step"),
        (TEXT.replace("0,1,,", "0,1,"), "Line 3 .* has 3 cells, not 4"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_runs(written(tmp_path, text))


def test_text_and_an_unfinished_line_are_left_out_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="unfinished"):
        assert values(written(tmp_path, TEXT + "1,4,0.")) == VALUES
    with pytest.warns(UserWarning, match="'val_loss' .* holds no numbers"):
        assert values(written(tmp_path, TEXT.replace("0.25", "good"))) == [VALUES[0], *VALUES[2:]]


def test_another_programs_table_of_that_name_is_no_run(tmp_path):
    (written(tmp_path, TEXT) / "metrics.csv").write_text("model,score\ncnn,1\n")
    assert values(tmp_path) == VALUES


def test_two_fits_in_one_file_get_a_warning(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,test,loss\n0,,4\n1,,3\n0,9,\n0,,2\n")
    with pytest.warns(UserWarning, match="'loss' goes back from step 1 to 0"):
        load_runs(tmp_path)
