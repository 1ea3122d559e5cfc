import ast
from pathlib import Path

import pytest
import torch
from torch import nn

import equidyn
from equidyn import InputError, Monitor, Objective, probes
from equidyn.probes.protocol import MemoryUse, ProbeInfo, divisible, read_only


@pytest.fixture
def objective(mlp, mse, examples):
    return Objective(mlp, mse, [examples])


def test_a_plain_function_gets_every_default():
    info = ProbeInfo(lambda objective: {})
    assert not (info.divisible or info.observes or info.needs_optimizer or info.of_training_batches)
    assert (info.fewest_batches, info.at_optimizer_batch(8), info.memory_use(4)) == (1, None, MemoryUse())
    assert info.check_model(nn.Identity()) is None


def test_a_subclass_is_divisible_until_it_overrides_the_call_and_unless_it_says_so():
    class Inherits(probes.GradientNoise):
        pass

    class Overrides(probes.GradientNoise):
        def __call__(self, objective):
            return super().__call__(objective)

    class SaysSo(Overrides):
        divisible = True

    class Declines(probes.GradientNoise):
        divisible = False

    found = [ProbeInfo(kind()).divisible for kind in (Inherits, Overrides, SaysSo, Declines)]
    assert found == [True, False, True, False]
    assert (
        ProbeInfo(divisible(lambda objective: {})).divisible and ProbeInfo(divisible(Overrides)()).divisible
    )


def test_observe_is_protected_unless_it_is_marked_read_only(objective):
    class Vandal(probes.LayerNorms):  # the mark on the method that it overrides does not count
        def observe(self, objective, step):
            objective.parameters[0].data.zero_()

    class Marked(probes.LayerNorms):
        observe = read_only(lambda self, objective, step: {"grad": torch.is_grad_enabled()})

    before = objective.point()
    Monitor(objective, [Vandal()]).step(1)
    assert torch.equal(objective.point(), before)
    with torch.no_grad():  # the protection would turn gradients on
        assert Monitor(objective, [Marked()]).step(1) == {"grad": 0}


def test_a_loss_with_its_graph_gives_the_batchs_gradient_and_needs_a_measuring_block(objective):
    with objective.measuring():
        parts = torch.autograd.grad(objective.loss_with_graph(0), objective.parameters)
    assert torch.equal(torch.cat([part.flatten() for part in parts]), objective.batch_gradient(0))
    with pytest.raises(InputError, match=r"objective.measuring\(\)"):
        objective.loss_with_graph(0)


def test_a_basis_takes_what_fits_in_a_gibibyte_within_its_limits():
    use = MemoryUse("hessian", 3, basis=(4, 20))
    assert [use.count_vectors(n, torch.float32) for n in (10, 2**25, 2**30)] == [23, 11, 7]


def test_a_mistaken_declaration_of_memory_is_refused():
    with pytest.raises(InputError, match="Did you mean 'hessian'"):
        MemoryUse("hesian")

    class InBytes(probes.Sharpness):
        def memory_use(self, batches):
            return 10**9

    with pytest.raises(InputError, match=r"InBytes.memory_use gave 1000000000"):
        ProbeInfo(InBytes()).memory_use(1)


def test_our_probes_and_matrices_use_no_private_attribute_of_another_object():
    root = Path(equidyn.__file__).parent
    files = [*root.glob("probes/**/*.py"), *root.glob("curvature/*.py"), root / "monitor.py"]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8")))]
    private = [n for n in nodes if isinstance(n, ast.Attribute) and n.attr[0] == "_" and n.attr[-1] != "_"]
    others = {ast.unparse(n) for n in private if ast.unparse(n.value) != "self"}
    assert others == {"layer._conv_forward", "layer._parameters", "torch._foreach_mul"}  # torch's own
