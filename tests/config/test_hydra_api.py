"""Each workaround for Hydra or OmegaConf: that it is needed, and that it works.

If an assertion on the library's own behaviour fails, remove that workaround from hydra_api.py.
"""

import ast
from pathlib import Path

import hydra
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from omegaconf import OmegaConf

import equidyn
from equidyn.config.compose import resolve_config
from equidyn.config.hydra_api import expand, interpolate
from equidyn.config.yaml_files import read_config, search_path
from equidyn.errors import InputError


@pytest.fixture
def compose_both(tmp_path):
    """Write experiments, and return how Hydra alone and how equidyn compose the one named `mine`."""

    def by_hydra():
        with hydra.initialize_config_dir(str(tmp_path / "experiment"), version_base="1.3"):
            return hydra.compose("mine")

    def write(files):
        (tmp_path / "experiment").mkdir(exist_ok=True)
        for name, content in files.items():
            (tmp_path / "experiment" / name).write_bytes(content)
        return by_hydra, lambda: resolve_config(["experiment=mine"], [tmp_path])

    return write


def parsed(text):
    return OverridesParser.create().parse_overrides([f"key={text}"])[0]


def test_only_one_module_imports_hydra_and_it_imports_nothing_private():
    found = {}
    for file in Path(equidyn.__file__).parent.rglob("*.py"):
        if "hydra" not in (text := file.read_text("utf-8")) and "omegaconf" not in text:
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
                found |= {(file.name, n): "._" in n for n in names if n.startswith(("hydra", "omegaconf"))}
    assert {name for name, _ in found} == {"hydra_api.py"} and not any(found.values())


def test_a_program_that_uses_hydra_itself_keeps_its_own(compose_both, tmp_path):
    _, by_equidyn = compose_both({"mine.yaml": b"seed: 3"})
    with hydra.initialize_config_dir(str(tmp_path / "experiment"), "theirs", version_base="1.3"):
        with pytest.raises(ValueError, match="already initialized"):
            hydra.initialize_config_dir(str(tmp_path), "theirs", version_base="1.3")
        assert by_equidyn()["batch_size"] == 8
        assert hydra.compose("mine") == {"seed": 3}
        assert hydra.compose("mine", return_hydra_config=True).hydra.job.name == "theirs"
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"), pytest.raises(HydraException):
        hydra.compose("train")  # equidyn's folders are off the search path again


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [("mine.yml", b"seed: 3", HydraException), ("mine.yaml", "seed: 3".encode("utf-16"), UnicodeError)],
)
def test_files_that_hydra_cannot_read_are_read(compose_both, name, content, error):
    by_hydra, by_equidyn = compose_both({name: content})
    with pytest.raises(error):
        by_hydra()
    assert by_equidyn()["seed"] == 3


def test_a_leading_zero_which_hydra_reads_as_octal_or_as_text_is_decimal(compose_both):
    by_hydra, by_equidyn = compose_both({"mine.yaml": b"seed: 010"})
    assert (by_hydra().seed, parsed("010").value()) == (8, "010")
    assert by_equidyn()["seed"] == resolve_config(["seed=010"])["seed"] == 10


def test_mentions_of_a_file_which_hydra_follows_without_a_bound_are_counted(compose_both, monkeypatch):
    files = {f"e{i + 1}.yaml": f"defaults: [e{i}@a, e{i}@b, _self_]".encode() for i in range(3)}
    by_hydra, by_equidyn = compose_both(files | {"e0.yaml": b"x: 1", "mine.yaml": b"defaults: [e3, _self_]"})
    assert str(by_hydra()).count("'x'") == 2**3
    monkeypatch.setattr("equidyn.config.hydra_api.MOST_FILES", 2**3)
    with pytest.raises(InputError, match="extends over 8 files"):
        by_equidyn()


def test_accents_which_hydras_grammar_refuses_are_text():
    with pytest.raises(HydraException):
        parsed("été")
    assert resolve_config(["sweep=été"])["sweep"] == "été"
    assert expand("sweep", "été,hiver", []) == ["été", "hiver"]


def test_a_range_which_hydra_lists_whole_to_shuffle_is_counted_first(monkeypatch):
    shuffled = []
    monkeypatch.setattr("hydra.core.override_parser.types.shuffle", lambda items: shuffled.append(len(items)))
    next(parsed("shuffle(range(1000))").sweep_string_iterator())
    assert shuffled == [1000]
    with pytest.raises(InputError, match="over 100,000 runs"):
        expand("seed", "shuffle(range(200000))", [])
    assert shuffled == [1000]


def test_a_reference_which_omegaconf_resolves_at_each_use_is_resolved_once():
    calls = []
    OmegaConf.register_new_resolver("counted", lambda: calls.append(1) or "x")
    config = {"a": "${counted:}", "b": "${a}${a}", "c": "${b}${b}"}
    try:
        expected = OmegaConf.to_container(OmegaConf.create(config), resolve=True)
        assert len(calls) == 1 + 2 + 4
        calls.clear()
        assert interpolate(config) == expected and len(calls) == 1
    finally:
        OmegaConf.clear_resolver("counted")


@pytest.mark.parametrize(
    "header",
    ["", "# @package a.b", "\n #@package  _global_ \n", "# note\n# @package a", "# @x y\n# @package a"],
)
def test_a_package_line_is_read_as_hydra_reads_it(tmp_path, header):
    (file := tmp_path / "mine.yaml").write_text(f"{header}\nseed: 1")
    assert read_config(file, "callbacks")[0] == ConfigSource._get_header_dict(header)["package"]


def test_a_glob_lists_a_users_options_with_equidyns(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "cnn_deep.yml").write_text("depth: 9")
    assert expand("model", "glob(cnn*)", search_path([tmp_path])) == ["cnn", "cnn_deep"]
