"""Time and memory to inspect and to load a 4 GB checkpoint, beside torch.load.

    python -m benchmarks.checkpoint_speed [--gigabytes 4] [--folder DIR]

Each figure comes from a fresh process, after its imports. Memory is the rise of the peak resident size; for a load,
the model exists beforehand. Exits with 1 where a target is missed.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tabulate import tabulate

WIDTH = 1024
FORMATS = ("zip", "legacy", "safetensors")


def make_model(gigabytes: float):
    """A quarter of the bytes in one tensor, and the rest in some 1,400."""
    import torch

    rows = int(gigabytes * 1e9) // (4 * WIDTH)
    with torch.device("meta"):
        layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(rows * 3 // 4 // WIDTH + 1)]
        model = torch.nn.Sequential(torch.nn.Embedding(rows // 4, WIDTH), *layers)
    model.to_empty(device="cpu").requires_grad_(False)
    for parameter in model.parameters():
        parameter.fill_(1)  # so that every page is resident
    return model


def write(path: Path, format: str, gigabytes: float) -> None:
    import torch
    from safetensors.torch import save_file

    weights = make_model(gigabytes).state_dict()
    if format == "safetensors":
        save_file(weights, path)
    else:
        torch.save(weights, path, _use_new_zipfile_serialization=format == "zip")


def measure(action: str, path: Path, gigabytes: float) -> tuple[float, float]:
    import torch
    from safetensors.torch import load_file

    from fxsize import inspect_checkpoint, load_checkpoint

    model = None if action == "inspect" else make_model(gigabytes)
    read = load_file if path.suffix == ".safetensors" else torch.load
    run = {
        "inspect": lambda: inspect_checkpoint(path),
        "load": lambda: load_checkpoint(model, path),
        "usual": lambda: model.load_state_dict(read(path)),
    }[action]
    before, start = peak_megabytes(), time.perf_counter()
    run()
    return time.perf_counter() - start, peak_megabytes() - before


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def in_a_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=4.0)
    parser.add_argument("--folder", help="where to write the files (default: the temporary folder)")
    options = parser.parse_args()
    rows, met = [], True
    for format in FORMATS:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            path = Path(folder, f"weights.{format}")
            in_a_fresh_process(write, path, format, options.gigabytes)
            megabytes = path.stat().st_size / 1e6
            inspect, load, usual = (
                in_a_fresh_process(measure, action, path, options.gigabytes) for action in ("inspect", "load", "usual")
            )
        figures = [f"{seconds:.2f} s, {rise:,.0f} MB" for seconds, rise in (inspect, load, usual)]
        rows.append([format, f"{megabytes:,.0f} MB", *figures, f"{load[0] / usual[0]:.2f}"])
        met &= inspect[0] < 1 and inspect[1] < 100 and load[1] < 0.1 * megabytes
    print(tabulate(rows, ["format", "file", "inspect", "load", "read, then load_state_dict", "load / that, in time"]))
    print("Targets (inspect under 1 s and 100 MB; load under a tenth of the file):", "met" if met else "MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
