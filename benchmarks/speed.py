"""Two AdamW steps, by fxsize and by its peers: each is the first call in a fresh process, after imports and building.

python -m benchmarks.speed [JOB ...] [--repeat N]
"""

import argparse
import json
import resource
import subprocess
import sys
import time

from tabulate import tabulate

from benchmarks.cases.llama import LLAMA_8B, LLAMA_70B, llama

TARGETS = {"resnet50": 10, "llama-8b": 40, "llama-70b": 100}  # times faster than MemTracker
FITS_IN_MEMORY = {"resnet50"}
STEPS = 2


def build(job):
    """The model and its keyword inputs, on the default device."""
    import torch

    if job == "resnet50":
        import torchvision

        return torchvision.models.resnet50(), {"x": torch.zeros(32, 3, 224, 224)}
    tokens = torch.zeros(1, 4096, dtype=torch.long)
    return llama(LLAMA_8B if job == "llama-8b" else LLAMA_70B), {"input_ids": tokens, "labels": tokens}


def train(model, inputs, optimizer, after_step=lambda: None):
    for _ in range(STEPS):
        output = model(**inputs)
        (output.loss if hasattr(output, "loss") else output.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def with_fxsize(job):
    import torch

    from fxsize import budget

    with torch.device("meta"):
        model, inputs = build(job)
    return lambda: budget(model, inputs, device="h100-80gb", steps=STEPS)


def with_memtracker(job):
    import torch
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    mode = FakeTensorMode()
    with mode:
        model, inputs = build(job)

    def run():
        with mode:
            optimizer, tracker = torch.optim.AdamW(model.parameters()), MemTracker()
            tracker.track_external(model, optimizer)
            with tracker:
                train(model, inputs, optimizer, tracker.reset_mod_stats)

    return run


def with_torchinfo(job):
    import torchinfo

    model, inputs = build(job)
    return lambda: torchinfo.summary(model, input_data=inputs, verbose=0)


def for_real(job):
    import torch

    model, inputs = build(job)
    return lambda: train(model, inputs, torch.optim.AdamW(model.parameters()))


TOOLS = {"fxsize": with_fxsize, "MemTracker": with_memtracker, "torchinfo": with_torchinfo, "real CPU": for_real}


def resident_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def time_here(tool, job):
    import torch._dynamo  # noqa: F401 - every optimizer imports it on first use, and imports are not timed

    run = TOOLS[tool](job)
    memory, start = resident_megabytes(), time.perf_counter()
    run()
    print(json.dumps([time.perf_counter() - start, resident_megabytes() - memory]))


def time_apart(tool, job, repeat):
    command = [sys.executable, "-m", "benchmarks.speed", job, "--tool", tool]
    runs = (subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True) for _ in range(repeat))
    return min(json.loads(run.stdout.splitlines()[-1]) for run in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(TARGETS))
    parser.add_argument("--repeat", type=int, default=1, help="take the best of this many processes")
    parser.add_argument("--tool", choices=TOOLS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.tool:
        return time_here(arguments.tool, *arguments.jobs)
    rows = []
    for job in arguments.jobs or TARGETS:
        tools = list(TOOLS)[: 4 if job in FITS_IN_MEMORY else 2]
        results = {tool: time_apart(tool, job, arguments.repeat) for tool in tools}
        seconds = [results[tool][0] if tool in results else None for tool in TOOLS]
        rows.append((job, *seconds, seconds[1] / seconds[0], TARGETS[job], results["fxsize"][1]))
    headers = ("job", *(f"{tool} s" for tool in TOOLS), "× MemTracker", "target", "fxsize adds MB")
    print(tabulate(rows, headers, floatfmt=".2f", missingval="-"))


if __name__ == "__main__":
    main()
