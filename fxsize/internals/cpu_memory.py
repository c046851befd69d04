"""Reading the CPU allocator through torch's profiler."""

import functools
import gc
import os
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from fxsize.internals.ops import Operator, find_op
from fxsize.internals.private import require

_EventType = require("torch._C._profiler:_EventType")
_START = "fxsize: start"


class _Change(NamedTuple):
    time: int
    address: int
    nbytes: int  # negative for a free
    kernel: int | None  # the outermost kernel that was running


class CpuMemory:
    """Counts what is allocated while it is entered. Peaks are taken from the call of `start` onwards."""

    def __init__(self) -> None:
        self._profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)

    def __enter__(self) -> "CpuMemory":
        gc.collect()  # earlier garbage would be freed on this run's account
        # The profiler logs each start and stop to stderr, at a level that it reads when it is first used.
        with mock.patch.dict(os.environ, KINETO_LOG_LEVEL=os.environ.get("KINETO_LOG_LEVEL", "6")):
            self._profile.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._profile.__exit__(*error)

    def start(self) -> None:
        with torch.autograd.profiler.record_function(_START):
            pass

    def peaks(self) -> tuple[int, int]:
        """The allocator's peak, and the peak without what a kernel takes and returns before it ends."""
        roots = self._profile.kineto_results.experimental_event_tree()  # type: ignore[union-attr]
        start = next(event.start_time_ns for event in roots if event.name == _START)
        changes = sorted(_changes(roots), key=lambda change: change.time)
        open_blocks: dict[int, int] = {}
        scratch: set[int] = set()
        unmatched: set[int] = set()  # frees of what an earlier profile saw allocated
        for index, change in enumerate(changes):
            if change.nbytes > 0:
                open_blocks[change.address] = index
            elif (made := open_blocks.pop(change.address, None)) is None:
                unmatched.add(index)
            elif change.kernel is not None and changes[made].kernel == change.kernel:
                scratch |= {made, index}

        def peak(left_out: set[int]) -> int:
            allocated = highest = 0
            for index, change in enumerate(changes):
                allocated += 0 if index in left_out else change.nbytes
                highest = allocated if change.time < start else max(highest, allocated)
            return highest

        return peak(unmatched), peak(unmatched | scratch)


def _changes(roots: list[Any]) -> Iterator[_Change]:
    stack: list[tuple[Any, int | None]] = [(event, None) for event in reversed(roots)]
    kernels = 0
    while stack:
        event, kernel = stack.pop()
        if event.tag == _EventType.Allocation:
            fields = event.extra_fields
            if fields.device.type == "cpu":
                yield _Change(event.start_time_ns, fields.ptr, fields.alloc_size, kernel)
            continue
        if kernel is None and _is_kernel(event.name):
            kernel = kernels = kernels + 1
        stack += [(child, kernel) for child in reversed(event.children)]


@functools.lru_cache(maxsize=4096)
def _is_kernel(name: str) -> bool:
    """Whether the event is an operator that does its own work, and not one that only calls others."""
    namespace, _, short_name = name.partition("::")
    if not short_name.isidentifier() or not namespace.isidentifier():
        return False
    packet = getattr(getattr(torch.ops, namespace), short_name, None)
    overloads = [find_op(f"{name}.{overload}") for overload in packet.overloads()] if packet is not None else []
    operators = [Operator(overload) for overload in overloads if overload is not None]
    return any(op.is_dispatched and not op.is_composite and not op.has_out_argument for op in operators)
