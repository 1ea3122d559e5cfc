"""Builds the docs site strictly: a broken link or a malformed docstring fails it.

The site's pages lie all over the repository, and Zensical reads one folder. So the pages in the navigation of
mkdocs.yml, and the files that they link to, are first copied to a temporary folder. They keep their paths
there, so one link works both on the site and in the repository. A notebook becomes a page with its
stored outputs.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from nbconvert import MarkdownExporter

ROOT = Path(__file__).resolve().parents[1]
LOCAL_LINK = re.compile(r"\]\((?!https?:)([^)#]+)")
NOTEBOOK_LINK = re.compile(r"(\]\((?!https?:)[^)#]+)\.ipynb")


def pages(nav: Any) -> Iterator[Path]:
    """The files of a navigation, which nests lists and dicts of titles."""
    if isinstance(nav, str):
        yield ROOT / nav
        return
    for entry in nav.values() if isinstance(nav, dict) else nav:
        yield from pages(entry)


def linked_files(page: Path) -> Iterator[Path]:
    """Figures, notebooks and the like. A link to a missing file is left for Zensical to report."""
    for link in LOCAL_LINK.findall(page.read_text("utf-8")):
        if (path := (page.parent / link).resolve()).is_file():
            yield path


def copy(file: Path, target: Path) -> None:
    """Pages, and notebooks as pages, with their links to notebooks led to those pages."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".ipynb":
        text, resources = MarkdownExporter().from_filename(str(file), {"unique_key": file.stem})
        for name, image in resources["outputs"].items():
            target.with_name(name).write_bytes(image)
    elif file.suffix == ".md":
        text = file.read_text("utf-8")
    else:
        shutil.copyfile(file, target)
        return
    target.with_suffix(".md").write_text(NOTEBOOK_LINK.sub(r"\1.md", text), "utf-8")


def build(out: Path) -> int:
    """Writes the site over the files in `out`, and returns the exit status."""
    settings = (ROOT / "mkdocs.yml").read_text("utf-8")
    config = yaml.safe_load(settings)
    listed = list(pages(config["nav"]))
    files = {*listed, *(ROOT / name for name in config["extra_css"])}
    files.update(*map(linked_files, listed))
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        for file in files:
            copy(file, project / config["docs_dir"] / file.relative_to(ROOT))
        (project / "mkdocs.yml").write_text(settings.replace(".ipynb", ".md"), "utf-8")
        (project / "src").symlink_to(ROOT / "src")
        # mkdocstrings formats signatures with the ruff that it finds on the path.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        command = [sys.executable, "-m", "zensical", "build", "--strict"]
        result = subprocess.run(
            command, cwd=project, env={**os.environ, "PATH": path}, stderr=subprocess.PIPE, encoding="utf-8"
        )
        print(result.stderr, end="", file=sys.stderr)
        # Zensical's strict mode does not count the warnings of griffe, which parses the docstrings.
        status = result.returncode or int("griffe:" in result.stderr)
        if status == 0:
            shutil.copytree(project / "site", out, dirs_exist_ok=True)
    return status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "site")
    sys.exit(build(parser.parse_args().out))
