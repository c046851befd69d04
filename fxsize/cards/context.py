"""The memory that a CUDA process takes outside PyTorch's allocator."""

from fxsize.units import MIB, round_up

# A straight line through what torch's out-of-memory messages show for ten cards (docs/cards.md). The driver sets
# aside local memory for every thread that can be resident, so the context grows with the chip and not its memory.
_FIXED_BYTES = 64 * MIB
_BYTES_PER_THREAD = 2304


def estimate_context(capability: tuple[int, int], multiprocessors: int) -> int:
    """The context of one process that has loaded a training step's kernels, lazily, and no NCCL."""
    threads = multiprocessors * _threads_per_multiprocessor(capability)
    return round_up(_FIXED_BYTES + _BYTES_PER_THREAD * threads, 2 * MIB)


def _threads_per_multiprocessor(capability: tuple[int, int]) -> int:
    """As CUDA_MAX_THREADS_PER_SM in torch's torch/headeronly/macros/Macros.h."""
    if capability == (7, 5):
        return 1024
    if (8, 6) <= capability < (9, 0) or capability[0] == 12:
        return 1536
    return 2048
