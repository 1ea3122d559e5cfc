"""How precisely a device computes: turning TF32 off for a while, and whether it has float64."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

Switch = tuple[str, str]
"""One of torch's `fp32_precision` settings, as (back end, operation)."""

_ROOT = ("generic", "all")
_PARENTS = {
    ("cuda", "all"): _ROOT,
    ("mkldnn", "all"): _ROOT,
    **{(name, op): (name, "all") for name in ("cuda", "mkldnn") for op in ("conv", "rnn", "matmul")},
}
_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


class _Setting(NamedTuple):
    value: str  # while no parent is set
    follows_parent: bool


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that has none, such as Apple's GPUs."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


@contextmanager
def full_float32() -> Iterator[None]:
    """A block in which convolutions, recurrent layers and matrix products use all of float32.

    TF32, the default of cuDNN's convolutions, keeps three digits: too few for differences of losses, or to
    tell whether a layer is equivariant.

    A switch that follows its parent is not written to, since torch has no way to set cuDNN's back to their
    default, which is TF32 unless `torch.backends.fp32_precision` says otherwise.
    """
    settings = _settings()
    with ExitStack() as stack:
        stack.callback(_restore, settings, _allows_cudnn_tf32())
        for switch, setting in settings.items():
            if not setting.follows_parent:
                _set(*switch, "ieee")
        # torch raises on reading one of its two older switches if it disagrees with the ones above.
        if (older := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
        # Setting cuDNN's would write to those that follow their parent, so only its readers are redirected.
        readers: list[tuple[Any, str]] = [
            (vars(type(torch.backends.cudnn))["allow_tf32"], "getter"),
            (torch._C, "_get_cudnn_allow_tf32"),
        ]
        for owner, name in readers:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, lambda: _get("cuda", "conv") == "tf32")
        yield


def _settings() -> dict[Switch, _Setting]:
    """What each switch itself is set to. torch only tells the value in effect, so the parents are varied."""
    settings = {_ROOT: _Setting(_get(*_ROOT), follows_parent=False)}
    for switch, parent in _PARENTS.items():
        values = []
        for value in ("ieee", "tf32", "none"):
            _set(*parent, value)
            values.append(_get(*switch))
        settings[switch] = _Setting(values[2], follows_parent=values[0] != values[1])
    for parent in set(_PARENTS.values()):
        _set(*parent, settings[parent].value)
    return settings


def _allows_cudnn_tf32() -> bool | None:
    with suppress(RuntimeError):
        return torch.backends.cudnn.allow_tf32
    return None


def _restore(settings: dict[Switch, _Setting], allows_cudnn_tf32: bool | None) -> None:
    for switch, setting in _settings().items():
        if setting != settings[switch]:
            _set(*switch, settings[switch].value)
    if allows_cudnn_tf32 not in (None, _allows_cudnn_tf32()):  # code in the block has set it
        torch._C._set_cudnn_allow_tf32(bool(allows_cudnn_tf32))
        _restore(settings, None)
