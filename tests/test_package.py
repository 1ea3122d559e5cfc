import subprocess
import sys

import pytest

import equidyn


def test_every_public_name_loads():
    assert all(getattr(equidyn, name) is not None for name in equidyn.__all__)
    with pytest.raises(AttributeError, match="no attribute 'hessian'"):
        _ = equidyn.hessian


def test_the_kernels_and_probes_load_no_framework():
    script = """
import sys, equidyn
assert "torch" not in sys.modules
from equidyn import Hessian, Monitor, Objective, load_runs, ops, probes, top_eigenpairs
print(sorted({"lightning", "hydra", "wandb", "escnn", "matplotlib", "pandas"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_a_module_that_moved_keeps_its_earlier_name():
    from equidyn import targets
    from equidyn.config.targets import bind, check_trusted

    assert (targets.bind, targets.check_trusted) == (bind, check_trusted)
