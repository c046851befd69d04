"""Each tool's error against the peak of real training steps on the CPU, over the zoo.

python -m benchmarks.peer_accuracy [NAME ...]

The real torchsummary and torchinfo run, so their crashes are their own. The peak is the CPU allocator's over three
steps of AdamW, scratch inside kernels included.
"""

import argparse
import contextlib
import io
import re
import statistics
import warnings

import torchinfo
import torchsummary
from tabulate import tabulate

import fxsize
from benchmarks.cases.zoo import ZOO
from fxsize.units import MIB


def torchsummary_bytes(model, args, kwargs):
    tensors = args or [kwargs["input_ids"]]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        torchsummary.summary(model, [tuple(tensor.shape[1:]) for tensor in tensors], len(tensors[0]), "cpu")
    return float(re.search(r"Estimated Total Size \(MB\): (\S+)", printed.getvalue())[1]) * MIB


def torchinfo_bytes(model, args, kwargs):
    result = torchinfo.summary(model, input_data=list(args) or kwargs, verbose=0, **(kwargs if args else {}))
    return result.total_input + result.total_output_bytes + result.total_param_bytes


def unless_it_crashes(tool, build):
    try:
        return tool(*build())  # a fresh model, since a crash leaves hooks behind
    except Exception:
        return None


def errors_of(build):
    """The real peak, and each tool's relative error: None where it crashes."""
    model, args, kwargs = build()
    peak = fxsize.measure(model, args, kwargs=kwargs, device="cpu").peak_bytes
    comparison = fxsize.compare(model, args, kwargs=kwargs, device="cpu")
    totals = {
        "torchsummary": unless_it_crashes(torchsummary_bytes, build),
        "torchinfo": unless_it_crashes(torchinfo_bytes, build),
        "hand recipe": comparison.hand_recipe.total_bytes,
        "fxsize": comparison.budget.peak_bytes,
    }
    return peak, {tool: None if total is None else total / peak - 1 for tool, total in totals.items()}


def score(errors):
    ran = [error for error in errors if error is not None]
    cells = [f"{len(ran)} of {len(errors)}"]
    if ran:
        median = statistics.median(map(abs, ran))
        cells += [f"{median:.1%}", f"{min(ran):+.1%} to {max(ran):+.1%}", sum(abs(error) <= 0.1 for error in ran)]
    return cells


def report(cases):
    results = {name: errors_of(build) for name, build in cases.items()}
    tools = list(next(iter(results.values()))[1])
    rows = [
        (name, f"{peak / MIB:.1f}", *("crashes" if error is None else f"{error:+.1%}" for error in errors.values()))
        for name, (peak, errors) in results.items()
    ]
    print(tabulate(rows, ("case", "real MiB", *tools), disable_numparse=True, colalign=("left", *["right"] * 5)))
    print()
    scores = [(tool, *score([errors[tool] for _, errors in results.values()])) for tool in tools]
    print(tabulate(scores, ("tool", "runs", "median error", "range", "within 10%")))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="cases of benchmarks/cases/zoo.py; by default all")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in ZOO]:
        parser.error(f"no case is named {unknown[0]}. Choose from: {', '.join(ZOO)}")
    warnings.simplefilter("ignore")
    report({name: ZOO[name] for name in names or ZOO})


if __name__ == "__main__":
    main()
