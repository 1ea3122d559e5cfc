import csv
import inspect
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from statistics import fmean, geometric_mean

import griffe
import nbformat
import pytest

from equidyn.cli import main

ROOT = Path(__file__).parents[1]
DOCS = sorted(ROOT.glob("docs/*.md"))
TUTORIAL = ROOT / "docs/tutorial.md"
OWN_TRAINER = ROOT / "docs/own-trainer.md"
PAGES = [
    *ROOT.glob("*.md"),
    *ROOT.glob("docs/**/*.md"),
    *ROOT.glob("experiments/*.md"),
    *ROOT.glob("experiments/*/README.md"),
]
MODULES = ["equidyn", "equidyn.ops", "equidyn.plots", "equidyn.probes", "equidyn.study"]
MODULES += [
    f"equidyn.probes.{name}" for name in ("protocol", "uncertainty", "eigen", "filter_space", "kinks")
]
OTHER_PUBLIC_NAMES = [
    "equidyn.cli.main",
    "equidyn.data.Splits",
    "equidyn.data.fields",
    "equidyn.models.Convolution",
    "equidyn.probes.curvature.MatrixProbe",
    "equidyn.probes.symmetry.InputProbe",
]


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [page for page in DOCS if examples(page) and page not in (TUTORIAL, OWN_TRAINER)],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run_in_order(page, two_runs, tmp_path, monkeypatch):
    shutil.copytree(two_runs[0], tmp_path / "runs" / "example")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(page)), {})


def test_the_tutorial_leads_to_its_figures(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cheap = ["callbacks.hessian.k=1", "callbacks.hessian.max_matvecs=4", "callbacks.sharpness.ascent_steps=1"]
    for line in "".join(examples(TUTORIAL, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        if program == "equidyn":
            assert main([*arguments, *tiny, *cheap] if arguments[0] == "train" else arguments) == 0
    printed = capsys.readouterr().out
    metrics = re.findall(r"^\| `(\w+/\w+)` \|", TUTORIAL.read_text("utf-8"), re.MULTILINE)
    assert metrics and [metric for metric in metrics if metric not in printed] == []

    names = {}
    exec("\n".join(examples(TUTORIAL)), names)
    assert all(
        map(Path.is_file, map(Path, ["overview.png", "curvature.png", "reports/tutorial/report.html"]))
    )
    edge, curve = 2 / names["optimizer"].defaults["lr"], list(names["curve"].values())
    assert curve[0] < 0.8 * edge
    assert fmean(curve[len(curve) // 2 :]) == pytest.approx(edge, rel=0.05)


def test_under_twenty_lines_lead_from_a_users_module_to_a_report_and_a_one_column_pdf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own, added = examples(OWN_TRAINER)
    assert "equidyn" not in own and len(added.splitlines()) < 20
    exec(own + added, names := {})
    assert names["runs"].groupby("model")["seed"].nunique().to_dict() == {"mlp": 3, "radial": 3}
    assert "train_loss" in Path("reports/field/report.html").read_text("utf-8")
    assert [text.get_text() for text in names["ax"].get_legend().texts][:2] == ["MLP", "SO(2)-equivariant"]
    assert re.search(rb"/MediaBox \[ 0 0 234 ", Path("loss.pdf").read_bytes())  # 3.25 inches, in points


def text_of(page):
    if page.suffix != ".ipynb":
        return page.read_text("utf-8")
    return "\n".join(cell.source for cell in nbformat.read(page, 4).cells if cell.cell_type == "markdown")


def anchors(page):
    headings = re.findall(r"^#+ (.+)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_every_page_is_in_the_navigation():
    listed = re.findall(r": (\S+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.MULTILINE)
    assert {ROOT / name for name in listed} == set(PAGES)


def exported(module):
    """Its `__all__`, or else the functions and classes that it defines."""
    own = [
        name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__
    ]
    return getattr(module, "__all__", [name for name in own if not name.startswith("_")])


@pytest.fixture(scope="module")
def public():
    """Each public name and its object, with the public methods and properties that our classes define."""
    paths = [f"{package}.{name}" for package in MODULES for name in exported(import_module(package))]
    found = {}
    for path in [*paths, *OTHER_PUBLIC_NAMES]:
        package, name = path.rsplit(".", 1)
        if path not in MODULES:
            found[path] = getattr(import_module(package), name)
    for path, value in list(found.items()):
        ours = [base for base in getattr(value, "__mro__", []) if base.__module__.startswith("equidyn.")]
        theirs = [base for base in getattr(value, "__mro__", []) if base not in ours]
        for name in {name for base in ours for name in vars(base) if not name.startswith("_")}:
            member = inspect.getattr_static(value, name)
            overrides_a_hook = any(hasattr(base, name) for base in theirs)
            if (inspect.isroutine(member) or isinstance(member, property)) and not overrides_a_hook:
                found[f"{path}.{name}"] = getattr(value, name)
    return found


def test_every_public_name_has_a_docstring_and_is_in_the_reference(public, tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/build_docs.py", "--out", tmp_path], check=True)
    html = "".join(page.read_text("utf-8") for page in tmp_path.glob("docs/reference/*.html"))
    # The source is read as the site reads it, since at run time a type alias or a dataclass has a stock text.
    source = griffe.load("equidyn", search_paths=[ROOT / "src"])
    assert [path for path in public if not source[path.removeprefix("equidyn.")].has_docstring] == []
    assert [path for path in public if f'id="{path}"' not in html] == []
    assert "<blockquote>" not in html, "a >>> example lies outside an Examples: section"

    for page in tmp_path.rglob("*.html"):
        assert not re.search(r'<(script|link|img)[^>]*(src|href)="(https?:)?//', page.read_text("utf-8")), (
            page
        )


def test_docstrings_describe_only_arguments_that_exist(public):
    unknown = []
    for path, value in public.items():
        if "Args:" not in (text := inspect.getdoc(value) or ""):
            continue
        parameters = inspect.signature(value).parameters
        if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            continue
        for section in griffe.Docstring(text).parse("google", warnings=False):
            if section.kind == griffe.DocstringSectionKind.parameters:
                names = [name.strip(" *") for entry in section.value for name in entry.name.split(",")]
                unknown += [f"{path}({name})" for name in names if name not in parameters]
    assert unknown == []


@pytest.mark.parametrize("op", ["3D sampler", "2D sampler", "deformable 2D"])
def test_the_kernels_speed_ups_are_those_of_the_stored_timings(op):
    with (ROOT / "benchmarks/results/ops_speed.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["op"] == op and row["peer_ms"]]
    measured = [
        geometric_mean(float(row["peer_ms"]) / float(row["ours_ms"]) for row in rows if row["pass"] == which)
        for which in dict.fromkeys(row["pass"] for row in rows)
    ]
    line = re.search(rf"^\| {op} .*", (ROOT / "docs/performance.md").read_text("utf-8"), re.MULTILINE)[0]
    assert list(map(float, re.findall(r"\| ([\d.]+) \(", line))) == pytest.approx(measured, abs=0.02)
