"""The lines that lead from torchsummary's total to a budget's peak. None of them is a remainder."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from fxsize.allocator.replay import replay
from fxsize.comparison.job_pass import JobPass
from fxsize.comparison.miscounts import Change, input_changes, parameter_changes, pass_changes
from fxsize.compat.tally import Tally
from fxsize.job.accounts import held_at_peak
from fxsize.render.views.common import label
from fxsize.results.budget import Budget, Holding
from fxsize.results.comparison import BridgeLine

DESCRIPTIONS = {
    "inputs-multiplied": "The dimensions of several inputs are multiplied, not added",
    "inputs-missed": "Inputs that input_size cannot describe, such as keyword arguments",
    "input-dtypes": "4 bytes assumed for each input number",
    "other-inputs": "The job's inputs differ from the model's arguments: targets, or arguments that the step makes",
    "parameters-doubled": "Parameters counted more than once: tied, reused, or under several parents",
    "not-parameters": "Buffers and computed tensors counted as parameters, for being named weight or bias",
    "parameters-missed": "Parameters missed: not named weight or bias, or in a module that has no row",
    "parameter-dtypes": "4 bytes assumed for each parameter",
    "other-weights": "Weights outside parameters(): packed, in plain containers, or the loss's",
    "parameters-at-peak": "Parameters that the job shards, gathers or replaces",
    "factor-of-two": "The factor of two: a gradient for every output, though backward holds only a few at a time",
    "rows-repeated": "Extra rows, for a module under several parents or a parametrized weight",
    "shapes-misread": "Shapes misread: a tuple's are multiplied, and every first dimension is taken for the batch",
    "other-mode": "Modules that run in only one of torchsummary's pass and the job's, whose mode or arguments differ",
    "output-dtypes": "4 bytes assumed for each output number",
    "parents-repeat": "Parent modules whose rows count a child's output again",
    "in-place-and-views": "In-place ops, views and inputs passed through, counted as new memory",
    "functional-ops": "Functional ops, which hooks never see: their results, indices and masks",
    "inside-layers": "Tensors that layers make and do not return: indices, masks, statistics, casts",
    "freed-in-forward": "Freed during the forward pass, because nothing needs them later",
    "activation-checkpointing": "Dropped by activation checkpointing",
    "micro-batches": "Only one micro-batch's activations are held at a time",
    "not-held-at-peak": "Activations that are already freed at the peak, or not yet made",
    "in-use-at-peak": "Activations held at the peak beyond what one pass keeps: in use, recomputed, or of another pass",
    "outside-forward": "Tensors that the loss and the rest of the step make",
    "buffers": "Buffers, such as BatchNorm's statistics",
    "gradients": "Gradients of the parameters, as far as they exist at the peak",
    "optimizer-state": "Optimizer state",
    "temporaries": "Temporaries of backward and the optimizer, gradients of activations among them",
    "workspaces": "Workspaces of CUDA's libraries, and scratch of kernels",
    "rounding": "The allocator's rounding of requests to blocks",
}


def build_bridge(
    table: Tally, whole: JobPass, savings: Sequence[tuple[str, JobPass]], budget: Budget
) -> tuple[BridgeLine, ...]:
    """`whole` is the job's pass without its savings. Each of `savings` adds one, and the last is the job itself."""
    held, rounding = _requested_at_peak(budget)
    totals: collections.Counter[str] = collections.Counter(dict.fromkeys(budget.breakdown, 0))
    for holding in held:
        totals[holding.category] += holding.bytes
    changes = [
        *input_changes(table, whole.forward),
        ("other-inputs", totals.pop("inputs") - sum(tensor.nbytes for tensor in whole.forward.inputs)),
        *parameter_changes(table, whole),
        ("parameters-at-peak", totals.pop("parameters") - whole.weight_bytes),
        *pass_changes(table, whole),
        *_lifetime_changes(whole, savings, held),
        *((category.replace("_", "-"), size) for category, size in totals.items() if category != "activations"),
        ("rounding", rounding),
    ]
    return tuple(
        BridgeLine(code, size, DESCRIPTIONS.get(code) or label(code.replace("-", "_")))
        for code, size in changes
        if size
    )


def _requested_at_peak(budget: Budget) -> tuple[Sequence[Holding], int]:
    """What is held at the peak, at the sizes that were asked for; and what the allocator adds to those."""
    trace = budget._trace
    if trace is None:  # the CPU rounds nothing
        return budget.held, 0
    replayed = replay(trace)
    requested = [allocation.nbytes for allocation in trace.allocations]
    added = [block - request for block, request in zip(replayed.block_bytes, requested, strict=True)]
    held, rounded = (held_at_peak(trace, dataclasses.replace(replayed, block_bytes=one)) for one in (requested, added))
    return held, sum(holding.bytes for holding in rounded)


def _lifetime_changes(
    whole: JobPass, savings: Sequence[tuple[str, JobPass]], held: Sequence[Holding]
) -> Iterator[Change]:
    """From every tensor that one forward pass makes to the activations at the peak."""
    yield "freed-in-forward", -sum(whole.made[index].nbytes for index in whole.freed)
    last = whole
    for code, job_pass in savings:
        yield code, job_pass.kept_bytes - last.kept_bytes
        last = job_pass

    # The budget is another run, so its tensors are matched with the pass's by the module and the op that made them.
    kept: collections.Counter[tuple[str, str]] = collections.Counter()
    for allocation in last.kept:
        kept[allocation.module, allocation.op] += allocation.nbytes
    at_peak = collections.Counter({(one.module, one.op): one.bytes for one in held if one.category == "activations"})
    makers = {(allocation.module, allocation.op) for allocation in last.made.values()}
    yield "not-held-at-peak", -(kept - at_peak).total()
    yield "in-use-at-peak", sum(size for maker, size in (at_peak - kept).items() if maker in makers)
    yield "outside-forward", sum(size for maker, size in at_peak.items() if maker not in makers)
