"""Grid sampling in 2D and 3D, and the checks of its arguments."""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch._C import _get_deterministic_algorithms, _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.overrides import _pop_mode_temporarily

from equidyn.ops import _dispatch, _library, _twins
from equidyn.ops._autograd import evaluate_by
from equidyn.ops._extension import solve_on_cpu
from equidyn.ops._form import PADDING_MODES, WIDTHS, Shaped, forward_request, present, working_dtype
from equidyn.ops._layout import Signature, can_lift_mode, layouts_in, plain_signature
from equidyn.ops._plan import CACHED_PLANS, Plan, plan_for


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
    # Values of other types may be unhashable, or invalid though equal to a valid one.
    if (
        (signature := plain_signature((input, grid)))
        and type(mode) is type(padding_mode) is str
        and type(cubic_a) is float
        and input is not None
        and grid is not None
    ):
        autocasting = _is_any_autocast_enabled() and _dispatch.is_autocasting(input)
        plan = _checked_plan(signature, autocasting, mode, padding_mode, bool(align_corners), cubic_a)
        if (
            plan.sample_on_cpu
            and not ((input.requires_grad or grid.requires_grad) and torch.is_grad_enabled())
            and forward_ad._current_level < 0
            and _library.SOLVERS.get("cpu") is solve_on_cpu
            and not _get_deterministic_algorithms()
        ):
            return plan.sample_on_cpu(input, grid)
        if plan.device_type in _library.SOLVERS:
            return evaluate_by(plan, (None, input, None, None, grid, None))
    if can_lift_mode():
        with _pop_mode_temporarily():
            return grid_sample(input, grid, mode, padding_mode, align_corners, cubic_a=cubic_a)

    _dispatch.check_types("grid_sample", {"input": input, "grid": grid})
    result_dtype = _check(input, grid, _dispatch.is_autocasting(input), mode, padding_mode, cubic_a)
    if _dispatch.uses_kernel(input):
        options = _kernel_options(mode, padding_mode, align_corners, cubic_a)
        return _dispatch.kernel()(input, None, None, grid, None, *options, result_dtype != input.dtype)
    working = working_dtype(input.dtype)
    input, grid = input.to(working), grid.to(working)
    result = _twins.grid_sample(input, grid, mode, padding_mode, bool(align_corners), cubic_a=cubic_a)
    return result.to(result_dtype)


@lru_cache(maxsize=CACHED_PLANS)
def _checked_plan(
    signature: Signature, autocasting: bool, mode: str, padding_mode: str, align_corners: bool, cubic_a: float
) -> Plan:
    input, grid = map(present, layouts_in(signature))
    wide = _check(input, grid, autocasting, mode, padding_mode, cubic_a) != input.dtype
    options = _kernel_options(mode, padding_mode, align_corners, cubic_a)
    return plan_for(
        forward_request(input.dtype, *options, wide), (None, signature[0], None, None, signature[1], None)
    )


def _kernel_options(
    mode: str, padding_mode: str, align_corners: bool | None, cubic_a: float
) -> tuple[tuple[int, ...], float]:
    # To a cache -0.0 is 0.0, so the sum makes it that for the kernel too.
    return (WIDTHS[mode], PADDING_MODES.index(padding_mode), 1 if align_corners else 0), float(cubic_a) + 0.0


def _check(
    input: Shaped, grid: Shaped, autocasting: bool, mode: str, padding_mode: str, cubic_a: float
) -> torch.dtype:
    """Returns the result's dtype."""
    _check_shapes(input, grid)
    _check_options(input.ndim - 2, mode, padding_mode, cubic_a)
    _dispatch.check_dtypes("grid_sample", {"input": input, "grid": grid}, ("grid",), autocasting)
    if not autocasting:
        return input.dtype
    if input.device.type == "cpu":  # torch's own rule for its sampler
        return working_dtype(input.dtype)
    return torch.promote_types(input.dtype, grid.dtype)


def _check_shapes(input: Shaped, grid: Shaped) -> None:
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
