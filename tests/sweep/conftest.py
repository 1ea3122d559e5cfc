import pytest

from equidyn.cli import main


@pytest.fixture
def sweep(tiny, tmp_path, monkeypatch, capsys):
    """Run `equidyn train -m` on tiny runs in `tmp_path`. Returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def sweep(*arguments):
        status = main(["train", "-m", *tiny, "callbacks=none", *arguments])
        printed = capsys.readouterr()
        return status, printed.err + printed.out

    return sweep
