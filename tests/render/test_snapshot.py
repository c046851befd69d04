import dataclasses
import io
import pickle
import random
import re
from itertools import accumulate, pairwise

import pytest
from torch.cuda import _memory_viz as viz

from fxsize.allocator.replay import replay
from fxsize.render.snapshot import snapshot_bytes
from fxsize.results.trace import EMPTY_CACHE, Allocation, MemoryTrace
from fxsize.units import MIB


class PlainData(pickle.Unpickler):
    def find_class(self, module, name):
        raise AssertionError(f"the viewer cannot load {module}.{name}")


def load(trace):
    return PlainData(io.BytesIO(snapshot_bytes(trace))).load()


def tensor(nbytes, module="", stream=0):
    return Allocation(nbytes, "activations", 1, "forward", module, "aten.mm", 0, stream)


def random_trace(seed, settings, limit):
    rng = random.Random(seed)
    allocations, events, live = [], [], []
    for _ in range(300):
        roll = rng.random()
        if roll < 0.02:
            events.append(EMPTY_CACHE)
        elif roll < 0.5 and live:
            events.append(~live.pop(rng.randrange(len(live))))
        else:
            live.append(len(allocations))
            events.append(len(allocations))
            allocations.append(tensor(rng.randrange(1, rng.choice([1, 8, 90]) * MIB), "a.b", rng.choice([0, 0, 3])))
    return MemoryTrace(allocations, events, settings, limit)


def highest(entries, up, down):
    signs = dict.fromkeys(up, 1) | dict.fromkeys(down, -1)
    return max(accumulate(signs.get(entry["action"], 0) * entry["size"] for entry in entries))


def check_totals(snapshot, peak_bytes, reserved_bytes, monkeypatch):
    monkeypatch.setattr(viz, "_format_size", str)  # exact bytes in place of "1.2GiB"
    summary = viz.segsum(snapshot)
    assert f"total_allocated: {peak_bytes}\n" in summary
    assert f"total_reserved: {reserved_bytes}\n" in summary

    lines = re.findall(r"^\w+ = \w+\[\d+:(\d+)\]$|^# free completed for \w+ (\d+)$", viz.trace(snapshot), re.MULTILINE)
    assert max(accumulate(int(made or 0) - int(freed or 0) for made, freed in lines)) == peak_bytes
    (entries,) = snapshot["device_traces"]
    assert highest(entries, ["segment_alloc", "segment_map"], ["segment_free", "segment_unmap"]) == reserved_bytes


@pytest.mark.parametrize("settings", ["", "expandable_segments:True", "max_split_size_mb:32"])
@pytest.mark.parametrize("limit", [None, 200 * MIB])
@pytest.mark.parametrize(("seed", "ties"), [(0, "oldest"), (1, "oldest"), (2, "newest")])
def test_torchs_tools_find_the_replays_totals(seed, ties, settings, limit, monkeypatch):
    trace = random_trace(seed, settings, limit)
    trace = dataclasses.replace(trace, ties=ties)
    result, snapshot = replay(trace), load(trace)
    check_totals(snapshot, result.peak_bytes, result.reserved_bytes, monkeypatch)

    # The viewer undoes the history from the segments, so they must hold just what the history leaves.
    left = {}
    for entry in snapshot["device_traces"][0]:
        if entry["action"] == "alloc":
            left[entry["addr"]] = entry["size"]
        elif entry["action"] == "free_completed":
            assert left.pop(entry["addr"]) == entry["size"]
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    assert left == {block["address"]: block["size"] for block in blocks if block["state"] == "active_allocated"}
    assert all(low["address"] + low["size"] <= high["address"] for low, high in pairwise(blocks))


def test_the_history_ends_at_the_last_peak():
    snapshot = load(MemoryTrace([tensor(4 * MIB)] * 2, [0, ~0, 1, ~1]))
    actions = [entry["action"] for entry in snapshot["device_traces"][0]]
    assert actions == ["segment_alloc", "alloc", "free_requested", "free_completed", "alloc"]


def test_memory_reserved_after_the_peak_is_one_labelled_segment(monkeypatch):
    snapshot = load(MemoryTrace([tensor(20 * MIB), tensor(20 * MIB), tensor(30 * MIB)], [0, 1, ~0, ~1, 2]))
    check_totals(snapshot, 40 * MIB, 70 * MIB, monkeypatch)
    last = snapshot["device_traces"][0][-1]
    assert (last["size"], last["frames"][0]["name"]) == (30 * MIB, "reserved at another moment of the job")


def test_running_out_is_marked():
    snapshot = load(MemoryTrace([tensor(20 * MIB), tensor(40 * MIB)], [0, 1], limit_bytes=50 * MIB))
    assert "raise OutOfMemoryError # 40.0MiB requested, 30.0MiB free" in viz.trace(snapshot)


def test_frames_run_from_the_op_out_through_the_modules():
    odd = '<b>"层"\n'
    snapshot = load(MemoryTrace([tensor(1, f"layers.0.{odd}")], [0]))
    block = snapshot["segments"][0]["blocks"][0]
    names = [frame["name"] for frame in block["frames"]]
    assert names == ["aten.mm", f"layers.0.{odd}", "layers.0", "layers", "forward", "activations"]
    assert [entry["category"] for entry in snapshot["device_traces"][0]] == ["unknown", "activations"]
    assert "module:0:layers;module:0:layers.0;" in viz.memory(snapshot, format_flamegraph=str)
    assert odd not in viz.trace_plot(snapshot)


def test_an_empty_job():
    snapshot = load(MemoryTrace([], []))
    assert "segments: 0" in viz.segsum(snapshot)
    assert viz.trace(snapshot) == ""
