"""Seeded random graphs with views, in-place ops and branches, against a real run and a brute-force count."""

import random

import pytest
import torch
from torch import nn

import fxsize

SHAPE = (4, 4)


# Each takes two 4x4 tensors, makes one call, and gives a 4x4 tensor.
STEPS = {
    "add": lambda x, y: x + y,
    "maximum": lambda x, y: torch.maximum(x, y),
    "tanh": lambda x, y: x.tanh(),
    "double": lambda x, y: x.double(),
    "bfloat16": lambda x, y: x.bfloat16(),
    "float": lambda x, y: x.float(),
    "transpose": lambda x, y: x.t(),
    "reshape": lambda x, y: x.reshape(SHAPE),
    "contiguous": lambda x, y: x.contiguous(),
    "detach": lambda x, y: x.detach(),
}


class RandomGraph(nn.Module):
    """`seen` is told of each op: its result, and the tensors that it read."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        kinds = [*STEPS, "relu_", "iadd", "cat", "chunk", "flatten"]
        self.program = [(rng.choice(kinds), rng.randint(0, at), rng.randint(0, at)) for at in range(rng.randint(3, 16))]
        self.returned = rng.randrange(len(self.program))

    def forward(self, x, seen=lambda result, *operands: result):
        values = [seen(self.first(x), x)]
        values = [seen(values[0].detach(), values[0])]  # autograd refuses some writes into views
        for kind, left, right in self.program:
            x, y = values[left], values[right]
            if kind in STEPS:
                result = seen(STEPS[kind](x, y), *((x, y) if kind in ("add", "maximum") else (x,)))
            elif kind == "relu_":
                result = seen(x.relu_(), x)
            elif kind == "iadd":
                x += 1
                result = seen(x, x)
            elif kind == "flatten":  # a view or a copy, by the strides
                flat = seen(x.flatten(), x)
                result = seen(flat.view(SHAPE), flat)
            else:
                joined = seen(torch.cat([x, y]), x, y)
                result = seen(joined.chunk(2), joined)[1] if kind == "chunk" else seen(joined[2:6], joined)
            values.append(result)
        last = seen(values[-1].float(), values[-1])
        return seen(self.last(last), last), values[self.returned]


def real_run(model):
    """Each op's results and operands, all kept alive so that no address is reused; and the model's output."""
    ops = []

    def seen(result, *operands):
        ops.append((result if isinstance(result, tuple) else (result,), operands))
        return result

    x = torch.randn(SHAPE)
    return x, ops, model(x, seen)


def brute_force_live_bytes(x, ops, output):
    def storages(tensors):
        return {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors if one is not x}

    live = []
    for at, (results, _) in enumerate(ops):
        made = storages(result for results, _ in ops[: at + 1] for result in results)
        needed = storages([*results, *output, *(operand for _, operands in ops[at:] for operand in operands)])
        live.append(sum(nbytes for address, nbytes in made.items() if address in needed))
    return live


@pytest.mark.parametrize("tracer", ["symbolic", "concrete"])
@pytest.mark.parametrize("seed", range(40))
def test_rows_equal_a_real_run_and_liveness_a_brute_force_count(seed, tracer):
    model = RandomGraph(seed)
    x, ops, output = real_run(model)
    analysis = fxsize.analyze(model, SHAPE, tracer=tracer)
    assert [[(one.shape, one.dtype) for one in op.outputs] for op in analysis.ops] == [
        [(tuple(result.shape), result.dtype) for result in results] for results, _ in ops
    ]
    live = brute_force_live_bytes(x, ops, output)
    assert [op.live_bytes for op in analysis.ops] == live
    assert analysis.peak_activation_bytes == max(live)
    assert sum(op.allocated_bytes for op in analysis.ops if op.live_at_peak) == max(live)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("seed", range(10))
def test_the_breakdown_of_a_budget_sums_to_its_peak(seed, device):
    budget = fxsize.budget(RandomGraph(seed), SHAPE, device=device, loss=lambda output: output[0].sum())
    assert sum(budget.breakdown.values()) == budget.peak_bytes > 0
