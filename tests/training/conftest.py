import pytest

from equidyn.config.compose import resolve_config

from .parts import task_of


@pytest.fixture(scope="session")
def task():
    """Build a small task from these command-line arguments."""
    return lambda *overrides: task_of(resolve_config(["model.parameters=null", "model.width=4", *overrides]))
