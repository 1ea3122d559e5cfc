"""The CUDA back end scatters by sorting samples into cells, and takes other paths as they fill up."""

import pytest
import torch

from .cases import MODES, PADDING_MODES, Convolution, Sampler, assert_all_close, derivatives

pytestmark = pytest.mark.parametrize("backend", ["emulated", *["cuda"] * torch.cuda.is_available()])

DENSITIES = {
    "crowded 2D": {"size": (2, 3), "points": (25, 30), "channels": 9},
    "crowded 3D": {"size": (1, 2, 2), "points": (9, 10, 10), "channels": 3, "spread": 0.1},
    "even 2D": {"size": (7, 9), "points": (8, 9), "channels": 5},
    "even 3D": {"size": (4, 5, 6), "points": (4, 4, 5), "channels": 1},
    "sparse 2D": {"size": (20, 23), "points": (1, 9), "channels": 3},
    "sparse 3D": {"size": (6, 7, 8), "points": (1, 1, 9), "channels": 2},
}


def assert_matches_the_twin(case, device):
    assert_all_close(
        derivatives(case.ours, case.tensors(device), 2), derivatives(case.twin, case.tensors(), 2)
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("density", DENSITIES.values(), ids=DENSITIES)
def test_the_sampler_matches_the_twin_however_many_points_share_a_cell(device, density, mode):
    for padding_mode in PADDING_MODES:
        assert_matches_the_twin(
            Sampler(**density, options={"mode": mode, "padding_mode": padding_mode}), device
        )


def test_the_convolution_matches_the_twin_when_its_taps_crowd_into_few_cells(device):
    case = Convolution(size=(2, 2), kernel=(15, 15), padding=7, channels=18, offset_groups=2, spread=0.1)
    input, offset, *rest = case.tensors()
    to_the_centre = 7.0 - torch.cartesian_prod(torch.arange(15), torch.arange(15)).flatten().repeat(2)
    tensors = [input, offset + to_the_centre[:, None, None] + 0.5, *rest]
    found = derivatives(case.ours, [tensor.to(device) for tensor in tensors], 2)
    assert_all_close(found, derivatives(case.twin, tensors, 2))
