"""Random streams that are independent of the ones that users seed."""

import zlib

import torch


def salted(seed: int, purpose: str) -> int:
    """A seed for one purpose.

    Seed 0 itself would replay the numbers that initialised a model after `torch.manual_seed(0)`, and a
    "random" direction would then lean towards the weights.
    """
    return zlib.crc32(f"{purpose} {seed}".encode())


def private_generator(seed: int, purpose: str) -> torch.Generator:
    return torch.Generator().manual_seed(salted(seed, purpose))
