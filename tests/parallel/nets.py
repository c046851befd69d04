"""Small models whose budgets can be worked out by hand."""

import functools

from torch import nn

import fxsize

WIDTH = 256
BLOCK_BYTES = 4 * (WIDTH * WIDTH + WIDTH)
BLOCKS = 4
MODEL_BYTES = BLOCKS * BLOCK_BYTES
STRATEGIES = ("ddp", "zero1", "fsdp")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.linear(x).relu()


def stack():
    return nn.Sequential(*(Block() for _ in range(BLOCKS)))


budget = functools.partial(fxsize.budget, inputs=(8, WIDTH), device="cpu", world_size=4)


def most(result, category):
    return max(point.breakdown.get(category, 0) for point in result.timeline)


def codes(result):
    return {note.code for note in result.notes}
