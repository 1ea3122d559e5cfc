"""An operator whose matrix-vector products cost next to nothing."""

from torch import Tensor


class Diagonal:
    """The solver's random vectors favour no axis, so this is as hard as any matrix with its spectrum."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.shape, self.dtype, self.device = (len(values), len(values)), values.dtype, values.device

    def __matmul__(self, vectors: Tensor) -> Tensor:
        return self.values[:, None] * vectors
