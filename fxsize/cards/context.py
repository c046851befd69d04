"""The memory that a CUDA process takes outside PyTorch's allocator."""

from fxsize.units import MIB


def estimate_context(capability: tuple[int, int], multiprocessors: int) -> int:
    return 400 * MIB
