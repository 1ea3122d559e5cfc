"""The names of irreps and subgroups, against the character tables and counts of any text on point groups."""

import re
from collections import Counter

import pytest
import torch

from equidyn.symmetry import Group, named_group, point_group

CUBE = named_group("full_octahedral")
SUBGROUPS = {subgroup.name: subgroup.elements for subgroup in point_group(CUBE).subgroups}


def subgroup(name):
    return Group(name, tuple(CUBE.matrices[g] for g in SUBGROUPS[name]))


def test_the_cube_has_98_subgroups_of_25_kinds():
    assert Counter(re.sub(r"\(.*", "", name) for name in SUBGROUPS) == {
        **dict.fromkeys(("C1", "Ci", "T", "Th", "Td", "O", "Oh"), 1),
        **dict.fromkeys(("C4", "S4", "C4h", "D4", "C4v", "D4h"), 3),
        **dict.fromkeys(("C3", "S6", "D3", "C3v", "D3d", "D2", "D2h"), 4),
        "D2d": 6,
        **dict.fromkeys(("C2", "Cs", "C2h"), 9),
        "C2v": 12,
    }


@pytest.mark.parametrize(
    ("group", "name", "invariant"),
    [
        ("full_octahedral", "C4v(y)", lambda x, y, z: y),
        ("full_octahedral", "C3v(x-y+z)", lambda x, y, z: x - y + z),
        ("full_octahedral", "C2v(x+y,z)", lambda x, y, z: x + y),
        ("full_octahedral", "C2v(z,x+y)", lambda x, y, z: z + x * y),
        ("full_octahedral", "D4h(x)", lambda x, y, z: x * x),
        ("full_octahedral", "D2d(z,x)", lambda x, y, z: x * y * z + z * z),
        ("full_octahedral", "Td", lambda x, y, z: x * y * z),
        ("full_octahedral", "Cs(z)", lambda x, y, z: x + 2 * y),
        ("octahedral", "D3(x+y+z)", lambda x, y, z: (x + y + z) ** 2),
        ("icosahedral", "D2", lambda x, y, z: x * x),
        ("d4", "D1(x)", lambda x, y: x),
        ("d4", "D1(x-y)", lambda x, y: x - y),
        ("d4", "D2(x+y)", lambda x, y: x * y),
        ("d4", "C2", lambda x, y: x * y + x * x),
        ("c16", "C2", lambda x, y: x * x),
    ],
)
def test_a_subgroup_is_that_which_keeps_its_polynomial(group, name, invariant):
    group = named_group(group)
    point = torch.rand(group.dim, dtype=torch.float64)
    values = [invariant(*group.matrix(g) @ point) for g in group.grid_elements]
    kept = tuple(g for g, value in enumerate(values) if torch.isclose(value, values[0]))
    assert {one.elements: one.name for one in point_group(group).subgroups}[kept] == name


@pytest.mark.parametrize(
    ("name", "irreps", "of_x_z_and_xy"),
    [
        ("C1", "A", "A A A"),
        ("Ci", "Ag Au", "Au Au Ag"),
        ("Cs(z)", "A' A''", "A' A'' A'"),
        ("C2h(z)", "Ag Bg Au Bu", "Bu Au Ag"),
        ("C2v(z,x)", "A1 A2 B1 B2", "B1 A1 A2"),
        ("D2h(z,x)", "Ag B1g B2g B3g Au B1u B2u B3u", "B3u B1u B1g"),
        ("S4(z)", "A B E", "E B B"),
        ("C4v(z)", "A1 A2 B1 B2 E", "E A1 B2"),
        ("D2d(z,x)", "A1 A2 B1 B2 E", "E B2 B2"),
        ("D4h(z)", "A1g A2g B1g B2g Eg A1u A2u B1u B2u Eu", "Eu A2u B2g"),
        ("D3d(x+y+z)", "A1g A2g Eg A1u A2u Eu", "A2u+Eu A2u+Eu A1g+Eg"),
        ("Th", "Ag Eg Tg Au Eu Tu", "Tu Tu Tg"),
        ("Td", "A1 A2 E T1 T2", "T2 T2 T2"),
        ("Oh", "A1g A2g Eg T1g T2g A1u A2u Eu T1u T2u", "T1u T1u T2g"),
    ],
)
def test_the_irreps_hold_the_functions_that_character_tables_list(name, irreps, of_x_z_and_xy):
    group = subgroup(name)
    found = point_group(group).irreps
    assert " ".join(irrep.name for irrep in found) == irreps
    x, _, z = moved = (torch.tensor(group.matrices).double() @ torch.rand(3).double()).T
    holders = [
        "+".join(one.name for one in found if abs(torch.tensor(one.projector).double() @ values) > 1e-6)
        for values in (x, z, x * moved[1])
    ]
    assert " ".join(holders) == of_x_z_and_xy


def test_every_subgroups_irreps_have_distinct_names_and_projectors_that_add_up_to_the_identity():
    for name in SUBGROUPS:
        irreps = point_group(subgroup(name)).irreps
        assert len({irrep.name for irrep in irreps}) == len(irreps)
        total = torch.tensor([irrep.projector for irrep in irreps], dtype=torch.float64).sum(0)
        assert total.tolist() == pytest.approx([1] + [0] * (len(total) - 1))
        assert len(set(irreps[0].projector)) == 1
