"""The trace, exactly on a Krylov subspace and by random signs on the rest."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.errors import check_integer
from equidyn.linalg._operator import BatchMean, Operator, check_finite, dimension, multiplying, over_batches
from equidyn.linalg._rows import affordable_rows, inner_on_device, orthonormalise, to_device, to_host
from equidyn.seeds import private_generator

FEWEST_TRACE_MATVECS = 3
_CHAINS = 3  # each sees one copy of an eigenvalue, and a large copy left over would skew the samples


@dataclass(frozen=True)
class Trace:
    """The traces of an operator's diagonal blocks: `values` and the `stderrs` of the sampling, `[blocks]`.

    `batch_samples` `[samples, batches, blocks]` holds the independent estimates of each batch's traces.
    """

    values: Tensor
    stderrs: Tensor
    batch_samples: Tensor
    matvecs: int


def estimate_trace(
    operator: Operator, matvecs: int = 48, *, blocks: Sequence[slice] = (slice(None),), seed: int = 0
) -> Trace:
    """Unbiased traces of the diagonal `blocks`, all from the same `matvecs` products.

    With the projector E on a block, tr(E A) = sum_q q^T E A q + mean_z z^T E A (I - Q Q^T) z, for orthonormal
    columns q of Q and vectors z of random signs. As in Hutch++ (Meyer et al. 2021), Q takes the large
    eigenvalues out of the variance. Here it is a block Lanczos basis, at one product a column, not two.
    The z are independent of Q and of each other, so their spread gives an honest standard error.
    An operator of dimension at most `matvecs` gets its exact trace.

    >>> estimate_trace(torch.diag(torch.tensor([3.0, 1.0, -9.0]))).values.round()
    tensor([-5.], dtype=torch.float64)
    """
    n = dimension(operator)
    check_integer("matvecs", matvecs, least=FEWEST_TRACE_MATVECS)
    depth = n if n <= matvecs else min(matvecs // 3, max(16, affordable_rows(n, operator.dtype)))
    generator = private_generator(seed, "trace")

    def signs() -> Tensor:
        draw = torch.randint(2, (n,), generator=generator, dtype=torch.int8, device="cpu")
        return to_device(draw, basis).mul_(2).sub_(1)

    def form(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """left^T E A_b right for each batch b and block E, its mean over batches, and A right."""

        def by_block(image: Tensor) -> Tensor:
            terms = left * image
            return torch.stack([terms[block].sum() for block in blocks])

        total, weights = torch.empty_like(right), operator.weights if isinstance(operator, BatchMean) else [1]
        by_batch = torch.stack(to_host(over_batches(operator, right, total, by_block)))
        check_finite(by_batch)
        return by_batch, by_batch.new_tensor(weights) @ by_batch, total

    with multiplying(operator):
        basis = torch.empty(depth, n, dtype=operator.dtype, device=operator.device)
        exact, images = [], deque(signs() for _ in range(_CHAINS))
        for i in range(depth):
            image = images.popleft()
            while not orthonormalise(image, basis[:i]).rest:  # an invariant subspace: look outside it
                image = signs()
            basis[i] = image
            *forms, image = form(basis[i], basis[i])
            exact.append(forms)
            images.append(image)
        images.clear()
        sampled = []
        for _ in range(matvecs - depth if depth < n else 0):
            z = signs()
            sampled.append(form(z, z.addmv(basis.T, inner_on_device(basis, z).to(z), alpha=-1))[:2])

    by_batch, mean = (torch.stack(part).sum(0) for part in zip(*exact, strict=True))
    if not sampled:
        return Trace(mean, torch.zeros_like(mean), by_batch[None], depth)
    batch_rests, rests = (torch.stack(part) for part in zip(*sampled, strict=True))
    return Trace(mean + rests.mean(0), rests.std(0) / math.sqrt(len(rests)), by_batch + batch_rests, matvecs)
