"""Small models, and the check against a real run, that the job tests share."""

from torch import nn

import fxsize
from benchmarks.cpu_accuracy import miss


def mlp(width=256):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(64), mlp(64)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def blocks(count=4):
    return nn.Sequential(*(Block() for _ in range(count)))


class Lambda(nn.Module):
    """A linear layer, and a function of (the layer, the input) as the forward."""

    def __init__(self, function, width=64):
        super().__init__()
        self.layer, self.function = nn.Linear(width, width), function

    def forward(self, x):
        return self.function(self.layer, x)


def assert_matches_real_run(model, inputs, tolerance=0.01, **options):
    predicted = fxsize.budget(model, inputs, device="cpu", **options)
    real = fxsize.measure(model, inputs, device="cpu", **options)
    assert abs(miss(predicted.peak_bytes, real)) <= tolerance, (predicted.peak_bytes, real.tensor_peak_bytes)
    return predicted


def codes(result):
    return {note.code for note in result.notes}
