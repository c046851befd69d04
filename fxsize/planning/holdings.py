"""Sums over a budget that steer a search."""

import collections
from collections.abc import Sequence

from fxsize.results.budget import Budget
from fxsize.results.trace import MemoryTrace


def activations_by_module(result: Budget) -> collections.Counter[str]:
    """The activations alive at the peak, for each module with its children."""
    held: collections.Counter[str] = collections.Counter()
    for holding in result.held:
        parts = holding.module.split(".") if holding.category == "activations" else []
        for length in range(1, len(parts) + 1):
            held[".".join(parts[:length])] += holding.bytes
    return held


def most_alive(trace: MemoryTrace, sizes: Sequence[int]) -> int:
    """The peak with these sizes for the allocations: a floor under any allocator's, and cheaper than a replay."""
    live = most = 0
    for event in trace.events:
        if event is not None:
            live += sizes[event] if event >= 0 else -sizes[~event]
            most = max(most, live)
    return most
