import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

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
