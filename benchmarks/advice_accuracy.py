"""Each row of `advise` against a real run of that row's own lines on the CPU, and the budgets that a search takes.

python -m benchmarks.advice_accuracy [rows | search] [CASE ...]
"""

import argparse
import gc
import time
import warnings

import torch
from tabulate import tabulate
from torch import nn

import fxsize
from benchmarks.gloo_ranks import RankMemory, on_fuller_rank
from fxsize.planning.search import fit_batch
from fxsize.units import MIB

STEPS = 3


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, width=64, depth=4):
        super().__init__()
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def stack():
    return Stack(), {"x": torch.randn(8, 32, 64)}


def resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [2, 2, 2, 2], num_classes=10), {"x": torch.randn(16, 3, 96, 96)}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4, "vocab_size": 1001}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))
    ids = torch.randint(1001, (8, 64))
    return model, {"input_ids": ids, "labels": ids}


CASES = {"stack": stack, "resnet": resnet, "llama": llama}


def loss_fn(output):
    return output.loss if hasattr(output, "loss") else output.mean()


def default_optimizer(model):
    return torch.optim.AdamW(model.parameters())


def real_peaks(make, code, make_optimizer=default_optimizer):
    """The allocator's peak, and the peak without kernels' scratch, of a plain loop to which `code` is applied."""
    with RankMemory() as memory:
        model, inputs = make()
        names = list(inputs)
        scope = {"torch": torch, "model": model, "optimizer": make_optimizer(model), "loss_fn": loss_fn, **inputs}
        del model, inputs
        exec(
            f"def train_step({', '.join(names)}):\n"
            f"    output = model({', '.join(f'{name}={name}' for name in names)})\n"
            "    loss_fn(output).backward()\n"
            "    optimizer.step()\n"
            "    optimizer.zero_grad()\n"
            f"{code}",
            scope,
        )
        gc.collect()
        start = time.time_ns()
        for _ in range(STEPS):
            scope["train_step"](*(scope[name] for name in names))
        scope.clear()
        gc.collect()
    return memory.peaks_after(start)


def peaks_of_case(name, code):
    return real_peaks(CASES[name], code)


def peaks_on_ranks(name, codes):
    """`real_peaks` of each code, on the fuller of two ranks."""
    return on_fuller_rank("benchmarks.advice_accuracy:peaks_of_case", [[name, code] for code in codes])


def rows(names):
    table = []
    for name in names or CASES:
        advice = fxsize.advise(*CASES[name](), device="cpu")
        alone = [row for row in advice.rows if row.same_hardware]
        sharded = [row for row in advice.rows if not row.same_hardware]
        peaks = [real_peaks(CASES[name], row.code) for row in alone]
        peaks += peaks_on_ranks(name, [row.code for row in sharded])
        for row, real in zip(alone + sharded, peaks, strict=True):
            table.append((name, row.title, row.peak_bytes / MIB, *(f"{row.peak_bytes / one - 1:+.2%}" for one in real)))
    print(tabulate(table, ("model", "row", "promised MiB", "against the allocator", "without scratch"), floatfmt=".2f"))


def search(devices):
    import torchvision

    with torch.device("meta"):
        model = torchvision.models.resnet50()
    table = []
    for device in devices or ("t4", "rtx-4090", "h100-80gb"):
        for precision, headroom in ((None, 0.0), ("fp16-mixed", 0.0), (None, 0.1)):
            found = fit_batch(model, (1, 3, 224, 224), device=device, precision=precision, headroom=headroom)
            table.append((device, precision or "fp32", headroom, found.size, found.budgets_run))
    print(tabulate(table, ("ResNet-50 on", "precision", "headroom", "largest batch", "budgets")))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", nargs="?", choices=("rows", "search"), default="rows")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    (rows if arguments.suite == "rows" else search)(arguments.names)


if __name__ == "__main__":
    main()
