import pytest
import yaml

from equidyn.cli import main
from equidyn.config.compose import resolve_config

TYPED = ["model=group", "callbacks.seed=${seed}", "seed=3"]


def printed(capsys, *arguments):
    assert main(["train", *arguments]) == 0
    return capsys.readouterr().out


def test_cfg_job_shows_references_as_written_unless_they_are_resolved(capsys):
    assert yaml.safe_load(printed(capsys, "--cfg", "job", *TYPED))["callbacks"]["seed"] == "${seed}"
    assert yaml.safe_load(printed(capsys, *TYPED, "-c", "job", "--resolve")) == resolve_config(TYPED)


def test_package_shows_one_section_or_value(capsys):
    header, _, section = printed(capsys, *TYPED, "--cfg=job", "-p", "model.layer").partition("\n")
    assert (header, yaml.safe_load(section)) == (
        "# @package model.layer",
        resolve_config(TYPED)["model"]["layer"],
    )
    assert printed(capsys, *TYPED, "--cfg", "job", "--resolve", "--package", "callbacks.seed") == "3\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--cfg hydra", "Type --cfg job"),
        ("--cfg model=group", "Type --cfg job"),
        ("--resolve", "Add --cfg job"),
        ("--cfg job -p optimiser", "Did you mean 'optimizer'?"),
        ("-m --cfg job", "use --dry-run"),
        ("-cn mine", "experiment=<name>"),
        ("--config-path=mine", "Type --config-dir"),
        ("--info", "--help lists the config groups"),
    ],
)
def test_hydras_other_flags_get_an_answer(capsys, arguments, message):
    assert main(["train", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
