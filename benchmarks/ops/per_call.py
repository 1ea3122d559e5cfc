"""Times single calls on tiny tensors beside torch's, and prints that table of docs/performance.md."""

import argparse
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from run import table
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from equidyn import ops

PASSES = ("forward", "forward with a graph", "forward and backward")
CALLS_PER_ROUND = 200


class IdleMode(TorchFunctionMode):
    """What torch charges for any function mode, such as `intercept()`: this one only passes calls on."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Call:
    """The call is text, so that no wrapper's time is added to both sides of a ratio."""

    text: str
    shapes: Mapping[str, Sequence[int]]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def timer(self, which: str) -> Callable[[], float]:
        """Gives the microseconds of a call, as the mean over one round."""
        torch.manual_seed(0)
        tensors = {
            name: torch.rand(shape, requires_grad=which != "forward") for name, shape in self.shapes.items()
        }
        names: dict[str, Any] = {"ops": ops, "F": functional, "grad": torch.autograd.grad, **tensors}
        text = self.text
        if which == "forward and backward":
            output: Tensor = eval(text, names)
            names |= {"tensors": tuple(tensors.values()), "cotangent": torch.rand_like(output)}
            text = f"grad({text}, tensors, cotangent)"
        timer = timeit.Timer(text, globals=names)

        def microseconds() -> float:
            with self.context():
                return 1e6 * timer.timeit(CALLS_PER_ROUND) / CALLS_PER_ROUND

        return microseconds


def pairs() -> Iterator[tuple[str, Call, Call]]:
    """A name, our call, and torch's."""
    theirs = "F.grid_sample(input, grid, align_corners=False)"
    for dims in (2, 3):
        shapes = {"input": (1, 1, *[4] * dims), "grid": (1, *[2] * dims, dims)}
        peer, intercepted = Call(theirs, shapes), Call(theirs, shapes, ops.intercept)
        yield f"{dims}D sampler", Call("ops.grid_sample(input, grid, align_corners=False)", shapes), peer
        yield f"{dims}D sampler through `intercept()`", intercepted, peer
        yield "the same, over torch under an idle mode", intercepted, Call(theirs, shapes, IdleMode)
    for dims in (2, 3):
        plain = {"input": (1, 1, *[4] * dims), "weight": (1, 1, *[3] * dims), "bias": (1,)}
        shapes = plain | {"offset": (1, dims * 3**dims, *[2] * dims), "mask": (1, 3**dims, *[2] * dims)}
        yield (
            f"deformable {dims}D, over a plain convolution",
            Call(f"ops.deform_conv{dims}d(input, offset, weight, bias, mask=mask)", shapes),
            Call(f"F.conv{dims}d(input, weight, bias)", plain),
        )


def compare(ours: Call, peer: Call, which: str, rounds: int) -> str:
    timers = ours.timer(which), peer.timer(which)
    _warm_up, *times = ([timer() for timer in timers] for _ in range(1 + rounds))
    our_time, peer_time = map(median, zip(*times, strict=True))
    return f"{median(a / b for a, b in times):.1f} ({our_time:.1f} / {peer_time:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, {ops.build_info()}")
    rows = ([name, *(compare(ours, peer, one, rounds) for one in PASSES)] for name, ours, peer in pairs())
    table("Our time over torch's (both in µs)", ["", *PASSES], rows)


if __name__ == "__main__":
    main()
