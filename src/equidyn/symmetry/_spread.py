"""How much outputs vary about their mean: a yardstick that a constant offset leaves as it is."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Moments:
    """What the spread needs of one batch of outputs, in float64 on the CPU.

    `means` is `[examples, channels]`, over an example's `pixels`. `deviation` is `[examples]`: the norm that
    is left without those means. `roundoff` is the relative rounding error of the outputs' dtype.
    """

    means: Tensor
    deviation: Tensor
    pixels: int
    roundoff: float


def as_reals(batch: Tensor) -> Tensor:
    """A float64 copy on the CPU, in which a complex channel is two real ones."""
    batch = batch.detach().cpu()
    if batch.is_complex():
        batch = batch.reshape(-1, 1) if batch.ndim == 1 else batch
        batch = torch.cat([batch.real, batch.imag], dim=1)
    return batch.double()


def moments(batch: Tensor, has_pixels: bool, region: Tensor | None = None) -> Moments:
    """Over the pixels that `region` marks. Without pixels, each entry of an example is a channel."""
    values = as_reals(batch if region is None else batch[:, :, region])
    values = values.flatten(2) if has_pixels else values.unsqueeze(-1).flatten(1).unsqueeze(-1)
    means = values.mean(2, keepdim=True)
    is_rounded = batch.is_floating_point() or batch.is_complex()
    roundoff = torch.finfo(batch.dtype).eps / 2 if is_rounded else 0.0
    return Moments(means[..., 0], (values - means).flatten(1).norm(dim=1), values.shape[2], roundoff)


def spreads(batches: Sequence[Moments]) -> tuple[Tensor, Tensor]:
    """For each example, ||y - m||, where m is each channel's mean over all examples; and its influence.

    The influence is the example's term in the delta method for the mean of the first, which allows for m
    being estimated too. Outputs with different numbers of channels have separate means.
    """
    widths = torch.cat([torch.full_like(one.deviation, one.means.shape[1]) for one in batches])
    sizes, influences = torch.zeros_like(widths), torch.zeros_like(widths)
    for width in {one.means.shape[1] for one in batches}:
        alike = [one for one in batches if one.means.shape[1] == width]
        means = torch.cat([one.means for one in alike])
        pixels = torch.cat([torch.full_like(one.deviation, one.pixels) for one in alike])
        shifts = means - means.mean(0)
        size = torch.cat([one.deviation for one in alike]).hypot(pixels.sqrt() * shifts.norm(dim=1))
        slope = (shifts * torch.where(size > 0, pixels / size, 0)[:, None]).mean(0)
        sizes[widths == width], influences[widths == width] = size, size - shifts @ slope
    return sizes, influences
