"""Which storages are alive at each op of a forward pass without gradients."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fxsize.results.analysis import Op


@dataclass
class Lifetime:
    """A storage lives from the op that makes it to the last op that reads any alias of it. Ops are given by index."""

    nbytes: int
    first: int
    last: int


def with_liveness(ops: Sequence[Op], lifetimes: Sequence[Lifetime]) -> tuple[tuple[Op, ...], Op | None]:
    """The ops with `live_bytes` and `live_at_peak` filled in, and the first one at the peak."""
    changes = [0] * (len(ops) + 1)
    for lifetime in lifetimes:
        changes[lifetime.first] += lifetime.nbytes
        changes[lifetime.last + 1] -= lifetime.nbytes
    live = list(itertools.accumulate(changes[:-1]))
    peak = live.index(max(live)) if live else -1
    holders = {one.first for one in lifetimes if one.nbytes and one.first <= peak <= one.last}
    filled = tuple(replace(op, live_bytes=live[at], live_at_peak=at in holders) for at, op in enumerate(ops))
    return filled, filled[peak] if filled else None
