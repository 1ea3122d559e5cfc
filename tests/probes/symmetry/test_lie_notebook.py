"""The notebook on pretrained models, with tiny ones of the same kinds in their place."""

import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pandas as pd
import pytest
import torch
from torch import nn

NOTEBOOK = Path(__file__).parents[3] / "notebooks" / "lie_attribution.ipynb"


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 2, 7, 4, 3), nn.BatchNorm2d(2), nn.MaxPool2d(3, 2, 1))
        self.conv, self.relu, self.head = (
            nn.Conv2d(2, 2, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Linear(2, 2),
        )

    def forward(self, x):
        x = self.stem(x)
        h = self.conv(self.relu(x.clone()))
        h += x
        return SimpleNamespace(logits=self.head(self.relu(h).mean((2, 3))))


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.learned = nn.Conv2d(3, 4, 16, 16), nn.Parameter(torch.randn(1, 198, 4))

    def forward(self, x):
        patches = self.patches(x).flatten(2).mT
        return torch.cat([self.learned[:, :1].expand(len(x), 1, 4), patches], 1) + self.learned[:, 1:]


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings, self.head = Embeddings(), nn.Linear(4, 2)
        self.block = nn.TransformerEncoderLayer(4, 1, 8, activation="gelu", batch_first=True, norm_first=True)

    def forward(self, x):
        return SimpleNamespace(logits=self.head(self.block(self.embeddings(x))[:, 0]))


@pytest.mark.filterwarnings("error:The layers .* share one term")
def test_its_code_runs_and_the_shares_of_each_kind_of_layer_add_up(monkeypatch):
    models = SimpleNamespace(from_pretrained=lambda name: ResNet() if "resnet" in name else ViT())
    logging = SimpleNamespace(disable_progress_bar=lambda: None)
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(AutoModelForImageClassification=models))
    monkeypatch.setitem(sys.modules, "transformers.utils", SimpleNamespace(logging=logging))
    cells = [cell for cell in nbformat.read(NOTEBOOK, as_version=4).cells if cell.cell_type == "code"]
    lines = [line for cell in cells for line in cell.source.splitlines() if not line.startswith("%")]
    with pd.option_context("display.max_colwidth", 50):  # which the notebook sets
        exec("\n".join(lines), names := {})

    sums = names["shares"].groupby(["model", "motion"])["share"].sum()
    assert sums.to_numpy() == pytest.approx([1] * 6, abs=1e-3)
    kinds = set(names["shares"]["kind"])
    assert kinds >= {"Conv2d, strided", "ReLU", "add()", "position embedding", "MultiheadAttention"}


def test_it_is_stored_with_its_figure_and_is_small():
    cells = nbformat.read(NOTEBOOK, as_version=4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
    assert {output.output_type for output in outputs} <= {"execute_result", "display_data"}
    assert NOTEBOOK.stat().st_size < 200_000
