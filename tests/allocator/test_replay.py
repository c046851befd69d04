import dataclasses
import random
from itertools import pairwise

import pytest

from fxsize.allocator.blocks import FREE, UNMAPPED, USED
from fxsize.allocator.replay import Replay, allocator_for, replay
from fxsize.errors import OptionError
from fxsize.results.trace import EMPTY_CACHE, Allocation, MemoryTrace
from fxsize.units import MIB, TIB

EXPANDABLE = "expandable_segments:True"


def trace_of(sizes, events=None, settings="", limit=None, streams=None):
    """Sizes and the limit are in MiB."""
    streams = streams or [0] * len(sizes)
    allocations = [
        Allocation(round(size * MIB), "activations", 1, "forward", "", "op", tick, stream)
        for tick, (size, stream) in enumerate(zip(sizes, streams, strict=True))
    ]
    events = range(len(sizes)) if events is None else events
    return MemoryTrace(allocations, events, settings, None if limit is None else limit * MIB)


def run(*arguments, ties="oldest", **options):
    return replay(dataclasses.replace(trace_of(*arguments, **options), ties=ties))


def reserved(result):
    return [nbytes / MIB for nbytes in result.reserved_after]


def blocks(result):
    return [nbytes / MIB for nbytes in result.block_bytes]


def test_an_empty_trace():
    assert run([], [EMPTY_CACHE]) == Replay([], [], 0, -1, 0, 0, None)


@pytest.mark.parametrize(
    ("nbytes", "block", "segment"),
    [
        (1, 512, 2 * MIB),
        (513, 1024, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB - 512, 10 * MIB - 512, 20 * MIB),
        (10 * MIB - 511, 10 * MIB, 10 * MIB),
        (11 * MIB - 512, 11 * MIB - 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # a remainder of just 1 MiB is not split off, and counts as allocated
    ],
)
def test_one_request(nbytes, block, segment):
    result = run([nbytes / MIB])
    assert (result.peak_bytes, result.reserved_bytes) == (block, segment)


def test_pools_and_streams_share_nothing():
    assert reserved(run([30, 1, 30, 30], [0, ~0, 1, 2, 3], streams=[0, 0, 1, 0])) == [30, 32, 62, 62]


def test_the_smallest_block_that_fits_is_taken():
    # Had the 14 gone into the 40, the last request would need a segment of its own.
    assert reserved(run([40, 16, 14, 40], [0, 1, ~0, ~1, 2, 3])) == [40, 56, 56, 56]


def test_a_freed_block_merges_with_both_neighbours():
    assert run([60, 20, 20, 20, 60], [0, ~0, 1, 2, 3, ~1, ~3, ~2, 4]).reserved_bytes == 60 * MIB


def test_blocks_of_different_segments_never_merge():
    assert run([20, 20, 40], [0, 1, ~0, ~1, 2]).reserved_bytes == 80 * MIB


def test_the_peak_is_where_it_is_first_reached():
    result = run([2, 4, 4], [0, 1, ~1, 2, ~2, ~0])
    assert (result.peak_bytes, result.peak_event) == (6 * MIB, 1)


def test_empty_cache_keeps_segments_that_are_partly_used():
    result = run([30, 2, 2, 1], [1, 2, 0, ~0, ~1, EMPTY_CACHE, 3])
    assert (reserved(result), result.reserved_bytes, result.retries) == ([50, 20, 20, 22], 50 * MIB, 0)


def test_a_segment_kept_by_one_release_goes_in_the_next():
    assert reserved(run([2, 2, 1], [0, 1, ~0, EMPTY_CACHE, ~1, EMPTY_CACHE, 2]))[-1] == 2


@pytest.mark.parametrize(("ties", "expected"), [("oldest", 70), ("newest", 50)])
def test_ties_decide_which_segment_is_kept_alive(ties, expected):
    # Two segments of 20 each have 11 free. Then 5 lands in one of them, and the older one's tenant leaves.
    sizes = [9, 9, 9, 5, 30]
    events = [0, 1, 2, ~1, 3, ~0, EMPTY_CACHE, 4]
    assert reserved(run(sizes, events, ties=ties))[-1] == expected


def test_an_unknown_rule_for_ties():
    with pytest.raises(OptionError, match="Unknown tie-breaking rule 'lowest'"):
        run([1], ties="lowest")


def test_a_full_card_releases_the_cache_of_every_pool_and_retries():
    result = run([1, 30, 50], [0, 1, ~0, ~1, 2], limit=50, streams=[0, 1, 0])
    assert (reserved(result), result.retries, result.failed_allocation) == ([2, 32, 50], 1, None)


def test_fragmentation_alone_can_fail_a_job():
    sizes, events = [60, 20, 20, 30], [0, ~0, 1, 2, ~1, 3]
    result = run(sizes, events, limit=80)
    assert (result.peak_bytes, result.reserved_bytes, result.failed_allocation) == (60 * MIB, 90 * MIB, 3)
    assert run(sizes, events, EXPANDABLE, limit=80).failed_allocation is None


def test_past_a_failure_the_card_grows_only_as_it_must():
    sizes, events = [40, 60, 80, 20], [0, ~0, 1, ~1, 2, 3]
    result = run(sizes, events, limit=50)
    assert (reserved(result), result.peak_bytes) == ([40, 60, 80, 100], 100 * MIB)
    assert (result.failed_allocation, result.retries) == (1, 1)
    assert run(sizes, events).reserved_bytes == 180 * MIB


@pytest.mark.parametrize("settings", ["", EXPANDABLE])
def test_a_request_beyond_any_card_and_a_card_with_no_room(settings):
    result = run([1, 20 * TIB / MIB], settings=settings, limit=-1)
    assert (result.failed_allocation, result.peak_bytes) == (0, 20 * TIB + MIB)


@pytest.mark.parametrize(
    ("settings", "second", "block", "total"),
    [
        ("", 30, 30, 100),
        ("max_split_size_mb:64", 30, 30, 130),  # an oversize block is not cut up for a smaller request
        ("max_split_size_mb:64", 82, 100, 100),  # it serves an oversize request whole
        ("max_split_size_mb:64", 80, 80, 180),  # unless that wastes 20 MiB
        ("max_split_size_mb:64,max_non_split_rounding_mb:40", 80, 100, 100),
    ],
)
def test_max_split_size(settings, second, block, total):
    result = run([100, second], [0, ~0, 1], settings)
    assert (blocks(result)[1], reserved(result)[1]) == (block, total)


@pytest.mark.parametrize(
    ("request_mib", "total", "retries"),
    [
        (30, 230, 0),  # the smallest oversize block, 70, is enough
        (150, 240, 0),  # 100 and 80 go, largest first; 70 and the small 20 stay
        (260, 260, 1),  # all three are too little, so the whole cache goes
    ],
)
def test_oversize_blocks_are_released_first(request_mib, total, retries):
    events = [0, 1, 2, 3, ~0, ~1, ~2, ~3, 4]
    result = run([70, 80, 100, 20, request_mib], events, "max_split_size_mb:64", limit=270)
    assert (reserved(result)[-1], result.retries) == (total, retries)


@pytest.mark.parametrize(
    ("nbytes", "block"), [(1200, 1536), (5000, 5120), (9000, 10240), (8192, 8192), (33 * MIB, 40 * MIB)]
)
def test_power_of_two_divisions(nbytes, block):
    assert run([nbytes / MIB], settings="roundup_power2_divisions:4").peak_bytes == block


def test_large_segment_size():
    assert reserved(run([2], settings="large_segment_size_mb:64")) == [64]
    assert reserved(run([70], settings=f"large_segment_size_mb:64,{EXPANDABLE}")) == [128]


def test_an_expandable_segment_maps_only_the_missing_pages():
    result = run([11, 30, 0.5, 70], [0, 1, 2, ~1, 3], EXPANDABLE)
    assert (reserved(result), blocks(result)) == ([20, 60, 62, 102], [11, 30, 0.5, 70])


def test_an_expandable_segment_unmaps_whole_pages_and_fills_the_lowest_gap():
    # Bytes 10 to 70 are freed, and pages 20 to 60 go. 45 then starts at 10 again, and maps both.
    result = run([10, 60, 10, 1, 45], [0, 1, 2, ~1, EMPTY_CACHE, 3, 4], EXPANDABLE)
    assert reserved(result) == [20, 80, 80, 42, 82]


def test_a_block_that_can_grow_is_used_last():
    # 15 is free at the start and 10 at the end. With the 8 at the start, 15 has to grow the end.
    assert reserved(run([15, 15, 8, 15], [0, 1, ~0, 2, 3], EXPANDABLE))[-1] == 60


def random_trace(seed, settings, limit):
    rng = random.Random(seed)
    sizes, events, live = [], [], []
    for _ in range(400):
        roll = rng.random()
        if roll < 0.02:
            events.append(EMPTY_CACHE)
        elif roll < 0.47 and live:
            events.append(~live.pop(rng.randrange(len(live))))
        else:
            live.append(len(sizes))
            events.append(len(sizes))
            sizes.append(rng.choice([0.001, 0.7, 3, 20, 45, 130]) * rng.choice([1, 1, rng.uniform(0.5, 1.5)]))
    return trace_of(sizes, events, settings, limit, [rng.choice([0, 0, 7]) for _ in sizes])


ALL_SETTINGS = pytest.mark.parametrize(
    "settings",
    [
        "",
        EXPANDABLE,
        "max_split_size_mb:21",
        "roundup_power2_divisions:[4:8,>:2]",
        f"{EXPANDABLE},max_split_size_mb:40,large_segment_size_mb:14",
    ],
)


@ALL_SETTINGS
@pytest.mark.parametrize("seed", range(4))
def test_blocks_tile_reserved_memory_at_every_event(seed, settings):
    trace = random_trace(seed, settings, limit=[None, 700][seed % 2])
    trace = dataclasses.replace(trace, ties=["oldest", "newest"][seed // 2])
    allocator, live = allocator_for(trace), {}
    for event in trace.events:
        if event is None:
            allocator.empty_cache()
        elif event < 0:
            allocator.free(live.pop(~event))
        else:
            request = trace.allocations[event]
            live[event] = allocator.allocate(request.nbytes, request.stream)
            assert live[event].size >= request.nbytes and live[event].pool.stream == request.stream

        free = [block for pool in allocator.pools() for _, _, block in pool.free]
        mapped = sorted([*live.values(), *free], key=lambda block: block.address)
        assert sum(block.size for block in mapped) == allocator.reserved_bytes
        assert all(low.address + low.size <= high.address for low, high in pairwise(mapped))
        assert all(block.state is USED for block in live.values())
        assert all(block.state is FREE and (block.next is None or block.next.state is not FREE) for block in free)
        if event is None:
            assert all(block.prev or block.next for block in free)
            assert all(block.size < 40 * MIB for block in free if EXPANDABLE in settings)

    for block in live.values():
        allocator.free(block)
    allocator.empty_cache()
    assert allocator.reserved_bytes == 0
    assert all(gap.state is UNMAPPED and gap.next is None for pool in allocator.pools() for _, gap in pool.gaps)


@ALL_SETTINGS
@pytest.mark.parametrize("seed", range(4))
def test_a_job_fails_exactly_when_reserved_memory_passes_the_limit(seed, settings):
    unlimited = replay(random_trace(seed, settings, None))
    needed = unlimited.reserved_bytes // MIB
    assert replay(random_trace(seed, settings, needed)) == unlimited
    assert replay(random_trace(seed, settings, needed // 3)).failed_allocation is not None
    for limit in (needed - 1, needed * 9 // 10, needed // 3):
        result = replay(random_trace(seed, settings, limit))
        over = [index for index, nbytes in enumerate(result.reserved_after) if nbytes > limit * MIB]
        assert result.failed_allocation == (over[0] if over else None)
        assert result.peak_bytes <= result.reserved_bytes
