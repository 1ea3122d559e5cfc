import os

import pytest

from equidyn.cli import main

COMMANDS = {
    "sbatch": 'echo >>"$T/submitted"; id=$(wc -l <"$T/submitted"); cp "$1" "$T/$id.sh"; '
    'env >"$T/variables"; echo "Submitted batch job $id"',
    "squeue": 'cat "$T/queue"',
    "scancel": 'echo "$@" >>"$T/cancelled"',
    "srun": "exit 1",
}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """The folder of stand-ins for SLURM's commands, where they keep what they were told."""
    (folder := tmp_path / "cluster").mkdir()
    for name, script in COMMANDS.items():
        (folder / name).write_text(f"#!/bin/sh\nT='{folder}'\n{script}\n")
        (folder / name).chmod(0o755)
    (folder / "queue").touch()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.fixture
def sweep(tiny, tmp_path, monkeypatch, capsys):
    """Run `equidyn train -m` on tiny runs in `tmp_path`. Returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def sweep(*arguments):
        status = main(["train", "-m", *tiny, "callbacks=none", *arguments])
        printed = capsys.readouterr()
        return status, printed.err + printed.out

    return sweep
