"""What a data set hands to training."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import TensorDataset


@dataclass(frozen=True)
class Splits:
    """Three sets of `(input, target)` pairs, and `facts` about them for the run's meta.json.

    An input is `[channels, y, x]`. A target is a class index, or the next frames `[steps, channels, y, x]`.
    """

    train: TensorDataset
    val: TensorDataset
    test: TensorDataset
    facts: dict[str, Any] = field(default_factory=dict)

    def fingerprint(self) -> str:
        """A hash of every value that training and evaluation see."""
        digest = hashlib.sha256()
        for split in (self.train, self.val, self.test):
            for tensor in split.tensors:
                digest.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
                digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()
