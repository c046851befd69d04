"""Measure a spread of jobs and single ops on this machine's GPU, for gpu_accuracy.py.

python -m benchmarks.measure_gpu measured.json [--only PATTERN]

It downloads nothing and stops within ten minutes. Run it on an idle card: the context is read from the card's free
memory. CUDA_VISIBLE_DEVICES picks the card.
"""

import argparse
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.gpu_jobs import JOBS, OPS, STEPS

FORMAT = "fxsize-gpu-measurements-1"
TIME_LIMIT_SECONDS = 570
# They would change what is measured, and a prediction does not read them.
_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE")


def _train(job, device):
    model, x = job.build()
    model, x = model.to(device), x.to(device)
    optimizer = job.optimizer(model.parameters())
    for _ in range(STEPS):
        job.step(model, optimizer, x)
    return model, x


def _passes(job, model, x):
    """What each pass keeps, and what it takes for a while on top of that. A guessed workspace shows here."""

    def watch(run):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = run()
        after = torch.cuda.memory_allocated()
        return result, {"kept": after - before, "passing": torch.cuda.max_memory_allocated() - max(before, after)}

    loss, forward = watch(lambda: job.loss(model, x))
    return {"forward": forward, "backward": watch(loss.backward)[1]}


def on_card(job, device="cuda"):
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # an earlier job's would hide this one's
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    model, x = _train(job, device)
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return {
        "allocated": torch.cuda.max_memory_allocated() - allocated,
        "reserved": torch.cuda.max_memory_reserved() - reserved,
        "context": total - free - torch.cuda.memory_reserved(),
        **_passes(job, model, x),
    }


def on_cpu(job):
    from fxsize.internals.cpu_memory import CpuMemory

    with CpuMemory() as memory:
        memory.start()
        _train(job, "cpu")
    return {"allocated": memory.peaks()[0]}


def describe_card():
    card = torch.cuda.get_device_properties(0)
    return {
        "name": card.name,
        "memory_bytes": card.total_memory,
        "capability": [card.major, card.minor],
        "multiprocessors": card.multi_processor_count,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
    }


def _work(names, device, journal):
    """A line for each result, written at once, since the next job may take the process down."""
    card = describe_card() if device == "cuda" else None
    for name in names:
        job = JOBS.get(name) or OPS[name]
        try:
            outcome = {"measured": on_card(job) if device == "cuda" else on_cpu(job)}
        except RuntimeError as error:  # a back end that the card lacks, or too little memory
            outcome = {"error": str(error).strip().partition("\n")[0]}
        with journal.open("a", encoding="utf-8") as file:
            print(json.dumps({"id": name, "card": card, **outcome}), file=file)
        if "error" in outcome:
            return  # a CUDA error can spoil the context, so the rest get a new process


def _in_new_process(names, device, seconds):
    """The results of the first few of `names`, and of one at least."""
    environment = {name: value for name, value in os.environ.items() if name not in _SETTINGS}
    with tempfile.TemporaryDirectory() as folder:
        journal = Path(folder) / "journal"
        journal.touch()
        command = [sys.executable, "-m", "benchmarks.measure_gpu", str(journal), "--device", device, "--work", *names]
        options = {"env": environment, "cwd": Path(__file__).parents[1], "timeout": seconds}
        try:
            process = subprocess.run(command, capture_output=True, text=True, **options)
            failure = process.returncode and (process.stderr.strip().splitlines() or [f"exit {process.returncode}"])[-1]
        except subprocess.TimeoutExpired:
            failure = "out of time"
        runs = [json.loads(line) for line in journal.read_text(encoding="utf-8").splitlines()]
    if failure and len(runs) < len(names):
        runs.append({"id": names[len(runs)], "card": None, "error": failure})
    return runs


def measure_all(names, device, path, seconds=TIME_LIMIT_SECONDS):
    """Each job has a process of its own, for its context; the ops share one. The file is written as they finish."""
    deadline = time.monotonic() + seconds
    report = {"format": FORMAT, "torch": str(torch.__version__), "card": None, "runs": []}
    while names:
        batch, left = names[:1] if names[0] in JOBS else names, deadline - time.monotonic()
        if left > 0:
            runs = _in_new_process(batch, device, left)
        else:
            runs = [{"id": name, "card": None, "error": "out of time"} for name in names]
        for run in runs:
            report["card"] = run.pop("card") or report["card"]
            print(f"{run['id']:36}{run.get('error') or format(run['measured']['allocated'], ',') + ' B'}", flush=True)
        report["runs"] += runs
        path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
        names = names[len(runs) :]
    return report


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the jobs and ops whose name matches")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries the script itself out")
    parser.add_argument("--work", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.work:
        _work(options.work, options.device, options.output)
        return
    if options.device == "cuda" and not torch.cuda.device_count():  # asking this starts no context
        parser.error("torch finds no CUDA device on this machine")
    names = [name for name in (*JOBS, *OPS) if re.search(options.only, name)]
    if not names:
        parser.error(f"no job or op matches {options.only!r}")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    measure_all(names, options.device, options.output)
    print(f"\nCompare with: python -m benchmarks.gpu_accuracy {options.output}")


if __name__ == "__main__":
    main()
