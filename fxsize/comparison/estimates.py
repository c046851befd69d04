"""torchsummary's figures, the hand recipe's and our own, each with its arithmetic."""

import math

from fxsize.compat.calls import ForwardPass, count_parameters, tensors_of
from fxsize.compat.tally import BYTES_PER_NUMBER, Tally
from fxsize.render.views.common import counted, in_words
from fxsize.results.budget import Budget
from fxsize.results.comparison import Estimate
from fxsize.units import format_bytes

_MOST_SHAPES = 4
_WEIGHTS = ("parameters", "buffers")


def torchsummary_estimate(table: Tally) -> Estimate:
    arithmetic = {
        "input_bytes": f"{_input_numbers(table)} × 4 bytes",
        "pass_bytes": f"2 × {table.output_numbers:,} numbers in {counted(len(table.rows), 'row')} × 4 bytes",
        "param_bytes": f"{table.params:,} parameters × 4 bytes",
    }
    sizes = (table.input_bytes, table.pass_bytes, table.param_bytes)
    return Estimate(table.params, *sizes, table.total_bytes, arithmetic, table.crash)


def _input_numbers(table: Tally) -> str:
    shapes = table.input_shapes
    if not 0 < len(shapes) <= _MOST_SHAPES:
        return f"{table.input_numbers:,} numbers"
    if table.input_numbers == sum(map(math.prod, shapes)):
        terms = " + ".join("×".join(map(str, shape)) or "1" for shape in shapes)
        return f"{terms} numbers" if len(shapes) == 1 else f"({terms}) numbers"
    factors = " × ".join(f"({'×'.join(map(str, shape[1:]))})" for shape in shapes)
    return f"{shapes[0][0]} × {factors} numbers"


def hand_recipe_estimate(forward: ForwardPass) -> Estimate:
    """4 bytes a parameter, plus the outputs of the model's direct children."""
    children = set(map(id, forward.model.children()))
    calls = [call for call in forward.calls if id(call.module) in children]
    output_bytes = sum(tensor.nbytes for call in calls for tensor in tensors_of(call.output))
    params = count_parameters(forward.model.parameters())
    arithmetic = {
        "input_bytes": "not counted",
        "pass_bytes": f"{output_bytes:,} bytes from {counted(len(calls), 'call')} of the model's direct children",
        "param_bytes": f"{params:,} parameters × 4 bytes",
    }
    sizes = (0, output_bytes, params * BYTES_PER_NUMBER)
    return Estimate(params, *sizes, sum(sizes), arithmetic)


def own_estimate(budget: Budget) -> Estimate:
    held = budget.breakdown
    parts = {
        "input_bytes": ["inputs"],
        "pass_bytes": [category for category in held if category not in ("inputs", *_WEIGHTS)],
        "param_bytes": list(_WEIGHTS),
    }
    arithmetic = {
        part: " + ".join(f"{format_bytes(held[name])} {in_words(name)}" for name in names if held[name]) or "none"
        for part, names in parts.items()
    }
    input_bytes, pass_bytes, param_bytes = (sum(held[name] for name in names) for names in parts.values())
    return Estimate(budget.total_params, input_bytes, pass_bytes, param_bytes, budget.peak_bytes, arithmetic)
