"""How time and memory grow with depth, batch and weights.

python -m benchmarks.scaling
"""

import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch
from tabulate import tabulate
from torch import nn

import fxsize
from benchmarks.speed import resident_megabytes

FEW_LAYERS = 30
PAIRS = 7
EXPORTS = {
    "analysis": (".dot", ".mmd", ".graphml", ".json", ".csv", ".svg", ".png", ".html"),
    "budget": (".json", ".csv", ".mmd", ".svg", ".png", ".html", ".pickle"),
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def stack(layers, width=256, device="meta"):
    with torch.device(device):
        return nn.Sequential(*(Block(width) for _ in range(layers)))


def cpu_seconds(call):
    gc.collect()  # or one call would pay for another's garbage
    start = time.process_time()
    call()
    return time.process_time() - start


def python_bytes(call):
    tracemalloc.start()
    call()
    memory = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return memory


def calls_for(layers, batch, folder, with_exports=True):
    model = stack(layers)
    calls = {
        "analyze": lambda: fxsize.analyze(model, (batch, 256)),
        "budget": lambda: fxsize.budget(model, (batch, 256)),
    }
    results = {"analysis": calls["analyze"](), "budget": calls["budget"]()}
    for kind, suffixes in EXPORTS.items() if with_exports else ():
        for suffix in suffixes:
            calls[f"{kind} {suffix}"] = lambda kind=kind, suffix=suffix: results[kind].export(folder / f"out{suffix}")
    return calls


def ratios(small, large):
    """Each time is the median over pairs of runs, one right after the other, since the machine's speed drifts."""
    for name in large:
        times = statistics.median(cpu_seconds(large[name]) / cpu_seconds(small[name]) for _ in range(PAIRS))
        yield name, times, python_bytes(large[name]) / python_bytes(small[name])


def footprint(device):
    """The weights of a large model, and what analysing and budgeting it adds to the process, in MB."""
    model, width = (stack(50, 8192), 8192) if device == "meta" else (stack(16, 2048, device), 2048)
    analyze, budget = fxsize.analyze, fxsize.budget
    before = resident_megabytes()
    weights = analyze(model, (8, width)).param_bytes
    budget(model, (8, width))
    print(json.dumps([f"on {device}", weights / 1e6, resident_megabytes() - before]))


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small = calls_for(FEW_LAYERS, 8, folder)
        deep, wide = calls_for(10 * FEW_LAYERS, 8, folder), calls_for(FEW_LAYERS, 80_000, folder, with_exports=False)
        print(tabulate(ratios(small, deep), ("10 × the layers", "× time", "× memory"), floatfmt=".1f"), "\n")
        print(tabulate(ratios(small, wide), ("10,000 × the batch", "× time", "× memory"), floatfmt=".1f"), "\n")
    commands = ([sys.executable, "-m", "benchmarks.scaling", device] for device in ("meta", "cpu"))
    rows = [json.loads(subprocess.check_output(command)) for command in commands]
    print(tabulate(rows, ("weights", "MB of weights", "MB added to the process"), floatfmt=",.0f"))


if __name__ == "__main__":
    footprint(sys.argv[1]) if sys.argv[1:] else main()
