"""Run the notebooks whose stored outputs are stale, and store the new ones.

    python scripts/run_notebooks.py [notebook ...]

A notebook that is named is run in any case. One is stale if its code or outputs have changed since this
script ran it, or if it would now show other figures or tables. The tests make the same check.

Under "equidyn", a notebook's metadata may say `"repeats": false`, if it trains or downloads and so cannot be
compared with another run, and `"runs"`, a pack that stands in for `../runs`. A cell's may name a `"file"`
that holds a copy of its image, for a page to show.
"""

import argparse
import base64
import hashlib
import json
import shutil
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
from nbclient import NotebookClient

from shown import Content, difference

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted(
    path
    for pattern in ("notebooks", "experiments", "experiments/*")
    for path in ROOT.glob(f"{pattern}/*.ipynb")
)
CONTENT = "application/json"
# With this, each figure and table comes with a record of what it shows.
PRELUDE = f"""
import sys
sys.path.append({str(ROOT / "scripts")!r})
import matplotlib.figure, pandas, shown
for kind in (matplotlib.figure.FigureBase, pandas.DataFrame):  # %matplotlib resets the formatters of Figure
    get_ipython().display_formatter.formatters[{CONTENT!r}].for_type(kind, shown.content)
"""

Notebook = Any


def executed(path: Path) -> Notebook:
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(PRELUDE))
    with TemporaryDirectory() as scratch:
        folder = path.parent
        if pack := _own(notebook).get("runs"):
            shutil.unpack_archive(folder / pack, Path(scratch, "runs"))
            (folder := Path(scratch, "notebooks")).mkdir()
        NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": folder}}).execute()
    del notebook.cells[0]
    return notebook


def _own(node: Any) -> dict[str, Any]:
    return node.metadata.get("equidyn", {})


def _code(notebook: Notebook) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def _digest(notebook: Notebook) -> str:
    cells = [(cell.source, cell.outputs) for cell in _code(notebook)]
    return hashlib.sha256(json.dumps(cells, sort_keys=True).encode()).hexdigest()


def contents(notebook: Notebook) -> list[Content]:
    """Of each figure and table, in order."""
    outputs = (output.get("data", {}) for cell in _code(notebook) for output in cell.outputs)
    return [data[CONTENT] for data in outputs if CONTENT in data]


def _copies(notebook: Notebook, folder: Path) -> Iterator[tuple[Path, bytes]]:
    for cell in _code(notebook):
        if file := _own(cell).get("file"):
            yield folder / file, base64.b64decode(cell.outputs[-1].data["image/png"])


def why_stale(path: Path) -> str | None:
    stored = nbformat.read(path, as_version=4)
    if _own(stored).get("sha256") != _digest(stored):
        return "its code or its outputs have changed since it was run"
    for file, image in _copies(stored, path.parent):
        if not file.exists() or file.read_bytes() != image:
            return f"{file.name} is not its image"
    if not _own(stored).get("repeats", True):
        return None
    pairs = zip_longest(contents(stored), contents(executed(path)), fillvalue=Content())
    for number, pair in enumerate(pairs, 1):
        if element := difference(*pair):
            return f"its figure or table {number} differs in {element}"
    return None


def store(path: Path) -> None:
    notebook = executed(path)
    for count, cell in enumerate(_code(notebook), 1):
        for node in (cell, *cell.outputs):
            if "execution_count" in node:
                node.execution_count = count
        if warned := [output.text for output in cell.outputs if output.get("name") == "stderr"]:
            raise SystemExit(f"{path.name} is left as it was, since a cell warns:\n{warned[0]}")
    notebook = nbformat.reads(nbformat.writes(notebook), as_version=4)  # as it will be read
    notebook.metadata["equidyn"] = {**_own(notebook), "sha256": _digest(notebook)}
    nbformat.write(notebook, path)
    for file, image in _copies(notebook, path.parent):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(image)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("notebooks", nargs="*", type=Path)
    named = parser.parse_args(arguments).notebooks
    for path in named or NOTEBOOKS:
        if reason := "it was named" if named else why_stale(path):
            store(path)
            print(f"Ran {path}: {reason}. Check its text, and the pages that quote it, against its outputs.")


if __name__ == "__main__":
    main()
