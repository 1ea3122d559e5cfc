"""The compiled extension, and what it was built with."""

# torch comes first, so that the extension binds to the OpenMP runtime that torch has loaded.
import torch  # noqa: F401

try:
    import equidyn._C as extension
except ImportError as error:
    raise ImportError(
        f"equidyn's compiled kernels did not load ({error}). Build them: run `pip install .` in a checkout, "
        "or `pip install -e .` to import the package from the checkout itself."
    ) from error

__all__ = ["build_info", "extension"]

_VECTOR_BITS = {"avx512": 512, "avx2": 256, "baseline": 128}


def build_info() -> dict[str, str]:
    """Which kernels this installation has: the CPU's vector width, the threading, and CUDA."""
    widest = extension.instruction_sets()[0]
    return {
        "cpu": f"{widest} ({_VECTOR_BITS[widest]}-bit vectors)",
        "threading": extension.threading(),
        "cuda": extension.cuda or "not built",
    }
