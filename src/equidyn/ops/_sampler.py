"""Grid sampling in 2D and 3D, and the checks of its arguments."""

import math

import torch
from torch import Tensor

from equidyn.ops import _dispatch, _twins
from equidyn.ops._form import PADDING_MODES, WIDTHS


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
    *,
    cubic_a: float = -0.75,
) -> Tensor:
    """Interpolates `input` at the points of `grid`, as `torch.nn.functional.grid_sample` does.

    Args:
        input: `(N, C, H, W)` or `(N, C, D, H, W)`.
        grid: `(N, H_out, W_out, 2)` or `(N, D_out, H_out, W_out, 3)`. Its last axis is `(x, y)` or
            `(x, y, z)`, and the image spans -1 to 1.
        mode: `"nearest"`, `"bilinear"` or `"bicubic"`. The last two may be spelt `"trilinear"` and
            `"tricubic"` in 3D.
        padding_mode: what lies outside: `"zeros"`, `"border"`, `"reflection"`, or `"periodic"`, where the
            first pixel follows the last.
        align_corners: whether -1 and 1 are the centres of the outermost pixels, not their outer edges.
        cubic_a: the parameter of the cubic kernel (Keys, 1981). -0.75 is torch's; -0.5 reproduces quadratics,
            and so gets slopes right.

    Returns:
        `(N, C, H_out, W_out)` or `(N, C, D_out, H_out, W_out)`.

    Examples:
        >>> row = torch.tensor([[[[1.0, 3.0, 7.0]]]])
        >>> grid_sample(row, torch.tensor([[[[0.5, 0.0]]]]), align_corners=True)
        tensor([[[[5.]]]])
    """
    tensors = {"input": input, "grid": grid}
    _dispatch.check_types("grid_sample", tensors)
    _check_shapes(input, grid)
    _check_options(input.ndim - 2, mode, padding_mode, cubic_a)
    working = _dispatch.check_dtypes("grid_sample", tensors, may_be_float32=("grid",))

    result_dtype = input.dtype
    if _dispatch.is_autocasting(input):  # torch's own rule for its sampler
        result_dtype = working if input.is_cpu else torch.promote_types(input.dtype, grid.dtype)

    if _dispatch.uses_kernel(input):
        options = (WIDTHS[mode], PADDING_MODES.index(padding_mode), 1 if align_corners else 0)
        wide = result_dtype != input.dtype
        return _dispatch.kernel()(input, None, None, grid, None, options, float(cubic_a), wide)
    input, grid = input.to(working), grid.to(working)
    result = _twins.grid_sample(input, grid, mode, padding_mode, bool(align_corners), cubic_a=cubic_a)
    return result.to(result_dtype)


def _check_shapes(input: Tensor, grid: Tensor) -> None:
    if input.ndim not in (4, 5):
        raise ValueError(
            f"grid_sample: input must be (N, C, H, W) or (N, C, D, H, W), but has shape {tuple(input.shape)}."
        )
    dims = input.ndim - 2
    if grid.ndim != input.ndim or grid.shape[0] != input.shape[0] or grid.shape[-1] != dims:
        points = "H_out, W_out" if dims == 2 else "D_out, H_out, W_out"
        raise ValueError(
            f"grid_sample: for an input of shape {tuple(input.shape)}, grid must be "
            f"({input.shape[0]}, {points}, {dims}), but has shape {tuple(grid.shape)}."
        )


def _check_options(dims: int, mode: str, padding_mode: str, cubic_a: float) -> None:
    if not isinstance(mode, str) or mode not in WIDTHS or (dims == 2 and mode.startswith("tri")):
        modes = [name for name in WIDTHS if dims == 3 or not name.startswith("tri")]
        raise ValueError(f"grid_sample: in {dims}D, mode must be one of {modes}, not {mode!r}.")
    if padding_mode not in PADDING_MODES:
        raise ValueError(
            f"grid_sample: padding_mode must be one of {list(PADDING_MODES)}, not {padding_mode!r}."
        )
    if not isinstance(cubic_a, int | float) or not -math.inf < cubic_a < math.inf:
        raise ValueError(
            f"grid_sample: cubic_a must be a finite number such as -0.75 or -0.5, not {cubic_a}."
        )
