"""`budget(device="cpu")` against real runs.

python -m benchmarks.cpu_accuracy [classifiers | zoo | hard | ops] [NAME ...]
"""

import argparse
import warnings

from tabulate import tabulate

import fxsize
from benchmarks.cases.hard import CASES
from benchmarks.cases.single_ops import SINGLE_OPS
from benchmarks.cases.zoo import ZOO
from fxsize.units import MIB

SUITES = {"zoo": ZOO, "hard": CASES, "ops": SINGLE_OPS}
CLASSIFIERS = ("resnet50", "mobilenet_v2", "vgg16", "densenet121")


def miss(predicted, measured):
    """The relative distance from the nearer of a real run's two readings, and zero between them."""
    nearest = min(max(predicted, measured.tensor_peak_bytes), measured.peak_bytes)
    return predicted / nearest - 1


def classifiers(names):
    import torchvision

    rows = []
    for name in names or CLASSIFIERS:
        model = torchvision.models.get_model(name)
        for optimizer in ("sgd", "adamw"):
            options = {"inputs": (8, 3, 224, 224), "device": "cpu", "optimizer": optimizer}
            predicted, real = fxsize.budget(model, **options).peak_bytes, fxsize.measure(model, **options).peak_bytes
            rows.append((name, optimizer, predicted / MIB, real / MIB, f"{predicted / real - 1:+.2%}"))
    headers = ("model, batch 8", "optimizer", "budget MiB", "allocator MiB", "error")
    print(tabulate(rows, headers, floatfmt=".1f"))


def cases(table, names):
    rows, within = [], 0
    for name in names or table:
        model, args, kwargs = table[name]()
        options = {"kwargs": kwargs, "device": "cpu", "mode": "train" if model.training else "inference"}
        real = fxsize.measure(model, args, **options)
        budget = fxsize.budget(model, args, **options)
        error = miss(budget.peak_bytes, real)
        within += abs(error) <= 0.02
        sizes = (budget.peak_bytes, real.tensor_peak_bytes, real.peak_bytes)
        rows.append((name, *(size / MIB for size in sizes), f"{error:+.2%}"))
    print(tabulate(rows, ("case", "budget MiB", "tensors MiB", "allocator MiB", "miss"), floatfmt=".2f"))
    print(f"\n{within} of {len(rows)} within 2%")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", nargs="?", choices=("classifiers", *SUITES), default="classifiers")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.suite == "classifiers":
        classifiers(arguments.names)
    else:
        cases(SUITES[arguments.suite], arguments.names)


if __name__ == "__main__":
    main()
