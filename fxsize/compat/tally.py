"""torchsummary 1.5.1's rows and sums, mistakes included, and the places where it would crash."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from fxsize.compat.calls import Call, ForwardPass, Other, Outline, Seen, class_name, refuses_hooks, tensors_of

BYTES_PER_NUMBER = 4
TRIAL_BATCH = 2  # it always runs this batch, and then writes batch_size over each first dimension

# How often it reads each attribute for one row. Each read of a parametrized one calls a module, which gets a row.
_READS = {"weight": 4, "bias": 3}


@dataclass(frozen=True)
class Row:
    call: Call
    name: str  # of the module's class
    is_repeat: bool  # there is a row for this call already, or torchsummary itself caused the call
    shape: list[Any]  # as printed
    numbers: int  # what the row adds to the forward/backward size, before doubling

    @property
    def params(self) -> int:
        return sum(weight.numel() for weight in self.call.weights.values())

    @property
    def is_trainable(self) -> bool:
        return "weight" in self.call.weights and self.call.weights["weight"].requires_grad


@dataclass(frozen=True)
class Tally:
    forward: ForwardPass
    rows: list[Row]
    input_shapes: list[tuple[int, ...]]  # with the batch that is reported
    input_numbers: int
    crash: str | None

    @property
    def output_numbers(self) -> int:
        return abs(_as_int64(sum(row.numbers for row in self.rows)))

    @property
    def params(self) -> int:
        return sum(row.params for row in self.rows)

    @property
    def trainable_params(self) -> int:
        return sum(row.params for row in self.rows if row.is_trainable)

    @property
    def input_bytes(self) -> int:
        return self.input_numbers * BYTES_PER_NUMBER

    @property
    def pass_bytes(self) -> int:
        return 2 * self.output_numbers * BYTES_PER_NUMBER

    @property
    def param_bytes(self) -> int:
        return self.params * BYTES_PER_NUMBER

    @property
    def total_bytes(self) -> int:
        return self.input_bytes + self.pass_bytes + self.param_bytes


def hook_counts(model: nn.Module) -> collections.Counter[int]:
    """How many hooks it puts on each module, by id: one for each way down from the root."""
    counts: collections.Counter[int] = collections.Counter()
    waiting = list(model.children())
    while waiting:
        module = waiting.pop()
        if not isinstance(module, (nn.Sequential, nn.ModuleList)):
            counts[id(module)] += 1
        waiting += module.children()
    return counts


def tally(model: nn.Module, forward: ForwardPass, batch_size: int | None, crash: str | None = None) -> Tally:
    """The table for a pass at the trial batch, or, with no `batch_size`, for a pass whose shapes stand as they are.

    `model` is the caller's. `crash` is a reason that is known already. Where there is one, there is no text to match,
    and so sizes that torchsummary would multiply are added.
    """
    listed = list(_listed(forward.calls, hook_counts(forward.model), False))
    crash = crash or _first_crash(model, forward, [call for call, _ in listed])
    # The copy of a traced module has another class.
    scripts = {path: module for path, module in model.named_modules() if isinstance(module, ScriptModule)}
    rows = [
        Row(
            call,
            class_name(scripts.get(call.path, call.module)),
            is_repeat,
            *_measure(call.output, batch_size, not crash),
        )
        for call, is_repeat in listed
    ]
    if _as_int64(sum(row.numbers for row in rows)) < 0:  # it takes the absolute value of the sum
        rows = [dataclasses.replace(row, numbers=-row.numbers) for row in rows]
    shapes = [_rebatched(tensor, batch_size and abs(batch_size)) for tensor in forward.inputs]
    if crash is None and batch_size is not None:
        input_numbers = abs(_as_int64(batch_size * math.prod(size for shape in shapes for size in shape[1:])))
    else:
        input_numbers = sum(map(math.prod, shapes))
    return Tally(forward, rows, shapes, input_numbers, crash)


def _listed(calls: Sequence[Call], hooks: collections.Counter[int], repeats: bool) -> Iterator[tuple[Call, bool]]:
    for call in calls:
        for hook in range(hooks[id(call.module)]):
            yield call, repeats or hook > 0
            for name, caused in call.calls_on_reading.items():
                yield from _listed(caused * _READS[name], hooks, True)


def _rebatched(tensor: Seen, batch_size: int | None) -> tuple[int, ...]:
    return (batch_size, *tensor.shape[1:]) if tensor.shape and batch_size is not None else tensor.shape


def _measure(output: Outline, batch_size: int | None, multiplies: bool) -> tuple[list[Any], int]:
    if multiplies and not isinstance(output, Seen):
        shapes = [[-1, *tensor.shape[1:]] for tensor in tensors_of(output)]
        return shapes, _as_int64(math.prod(size for shape in shapes for size in shape))
    shapes = [list(_rebatched(tensor, batch_size)) for tensor in tensors_of(output)]
    numbers = sum(abs(math.prod(shape)) for shape in shapes)
    return shapes[0] if isinstance(output, Seen) else shapes, -numbers if (batch_size or 0) < 0 else numbers


def _as_int64(number: int) -> int:
    """Its sums are NumPy's, and the product of a few feature maps overflows them."""
    return (number + 2**63) % 2**64 - 2**63


def _first_crash(model: nn.Module, forward: ForwardPass, calls: Sequence[Call]) -> str | None:
    """In the order in which it would meet them."""
    for path, module in model.named_modules():
        if path and refuses_hooks(module):
            return f"{path} is a TorchScript module, which refuses hooks"
    for call in calls:
        if problem := _unreadable_arguments(call.args) or _unreadable_output(call.output):
            return f"{_name(call)} {problem}"
    for call in calls:
        if len({max(len(tensor.shape), 1) for tensor in tensors_of(call.output)}) > 1:
            return f"{_name(call)} returns tensors of different rank, whose shapes it cannot multiply"
    if len({len(tensor.shape) for tensor in forward.inputs}) > 1:
        return "the inputs differ in rank, so it cannot multiply their shapes"
    if not any(call.weights for call in calls):
        return "no row has a weight or a bias, which its sum of parameters needs"
    return None


def _name(call: Call) -> str:
    return f"{call.path} ({class_name(call.module)})"


def _unreadable_arguments(args: tuple[Outline, ...]) -> str | None:
    if not args:
        return "is called with no positional argument, and it reads the shape of the first"
    if not isinstance(args[0], Seen):
        return f"takes {_kind(args[0])} as its first argument, where it expects a tensor"
    return None if args[0].shape else "takes a scalar, which has no batch dimension to overwrite"


def _unreadable_output(output: Outline) -> str | None:
    if isinstance(output, Seen):
        return None if output.shape else "returns a scalar, which has no batch dimension to overwrite"
    if not isinstance(output, tuple):
        return f"returns {_kind(output)}, where it expects a tensor"
    for item in output:
        if not isinstance(item, Seen):
            held = "a nested tuple" if isinstance(item, tuple) else _kind(item)
            return f"returns {held} among its outputs, where it expects only tensors"
    return None


def _kind(outline: Outline) -> str:
    if isinstance(outline, Other):
        return "None" if outline.type_name == "None" else f"an object of type {outline.type_name}"
    return "a dict" if isinstance(outline, dict) else "a list or tuple"
