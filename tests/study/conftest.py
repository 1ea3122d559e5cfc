import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

from equidyn.config.identity import in_effect
from equidyn.runs import is_incidental

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


@pytest.fixture(scope="session")
def experiment():
    """Imports a script of experiments/ as it runs: with the modules beside it."""

    def load(name):
        path = EXPERIMENTS / f"{name}.py"
        spec = spec_from_file_location(name.replace("/", "_"), path)
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(path.parent)
            patch.setitem(sys.modules, spec.name, module := module_from_spec(spec))
            spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture(scope="session")
def identity():
    """What makes a config the run that it is, as a value that can be hashed."""
    return lambda config: frozenset(
        (k, v) for k, v in in_effect(config).items() if v is not None and not is_incidental(k)
    )
