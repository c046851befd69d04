"""Budgets built by hand whose timelines rise and fall as a real job's do."""

from collections import Counter

from fxsize.results.base import Deferred
from fxsize.results.budget import CATEGORIES, Holding, Moment, TimelinePoint
from fxsize.units import GIB, MIB
from tests.render import records

KERNELS = {"Linear": "addmm", "Conv2d": "convolution", "Embedding": "embedding"}


def training(analysis, *, steps=3, capacity=16 * GIB, spike=2 * GIB, **fields):
    """Each op keeps its share of 4 GiB until backward. The peak is one op wide: `spike` in step 2's loss."""
    each = 4 * GIB // len(analysis.ops)
    kernels = [(op.module, KERNELS.get(op.target, op.target)) for op in analysis.ops]
    live = Counter({(*kernels[0], "parameters"): GIB})
    points, held = [], []

    def visit(step, phase, module, op):
        breakdown = dict.fromkeys(CATEGORIES, 0)
        for (_, _, category), nbytes in live.items():
            breakdown[category] += nbytes
        allocated = sum(breakdown.values())
        reserved = max(allocated + 64 * MIB, points[-1].reserved_bytes if points else 0)
        points.append(TimelinePoint(step, phase, module, op, allocated, reserved, breakdown))

    visit(0, "setup", "", "to")
    for step in range(1, steps + 1):
        for module, op in kernels:
            live[module, op, "activations"] += each
            visit(step, "forward", module, op)
        live["", "log_softmax", "temporaries"] = spike
        visit(step, "loss", "", "log_softmax")
        if step == 2:
            held = [Holding(*key, 1, nbytes) for key, nbytes in live.items() if nbytes]
        del live["", "log_softmax", "temporaries"]
        for module, op in reversed(kernels):
            live[module, op, "activations"] -= each
            live["", "mm", "gradients"] += each // 4
            visit(step, "backward", module, op)
        live["", "zeros_like", "optimizer_state"] = 2 * GIB
        visit(step, "optimizer", "", "foreach_sqrt")
        del live["", "mm", "gradients"]

    reserved = points[-1].reserved_bytes
    total = reserved + 512 * MIB
    fits = None if capacity is None else total <= capacity
    made = {
        "reserved_bytes": reserved,
        "total_bytes": total,
        "capacity_bytes": capacity,
        "fits": fits,
        "headroom_bytes": None if capacity is None else capacity - total,
        "out_of_memory_at": Moment(2, "loss", "", "log_softmax") if fits is False else None,
        "peak_phase": "loss",
        "peak_module": "",
        "peak_op": "log_softmax",
        "_timeline": Deferred.of(tuple(points)),
        "_analysis": Deferred.of(analysis),
    }
    return records.budget(held, **{**made, **fields})


def crowded():
    """Every known category and some unknown ones, most of them too thin to see, under long names."""
    extra = ("kv_cache", "gradient_buckets", "gather_buffers", "a_category_from_a_later_version", "another")
    module = "model." + "a_very_long_module_name." * 12 + "模块" * 20
    held = [Holding(module, "mm", category, 1, MIB) for category in (*CATEGORIES, *extra)]
    held.append(Holding(module, "bmm", "temporaries", 1, 900 * GIB))
    return records.budget(held, model_name="W" * 200, settings={"inputs": "x " * 300}, peak_phase="decode")
