"""The size of an 8B Llama's report, and how long Chromium takes to open it.

Run: python -m benchmarks.report_speed [--screenshots FOLDER]

The MNIST network and ResNet-50 are opened in the same run, so the ratio to the smallest page shows what is owed to
the model's size on any machine. It exits with 1 if the Llama's page misses a target.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchvision
from playwright.sync_api import sync_playwright
from tabulate import tabulate
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import fxsize

MOST_BYTES = 5_000_000
MOST_SECONDS = 2.0
OPENINGS = 5


class Net(nn.Module):
    """The classic two-convolution MNIST network."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.dropout1, self.dropout2 = nn.Dropout(0.25), nn.Dropout(0.5)
        self.fc1, self.fc2 = nn.Linear(9216, 128), nn.Linear(128, 10)

    def forward(self, x):
        x = self.conv2(self.conv1(x).relu()).relu()
        x = self.dropout1(nn.functional.max_pool2d(x, 2)).flatten(1)
        return self.fc2(self.dropout2(self.fc1(x).relu())).log_softmax(1)


def mnist():
    return fxsize.budget(Net(), (64, 1, 28, 28), device="t4")


def resnet50():
    with torch.device("meta"):
        model = torchvision.models.resnet50()
    return fxsize.budget(model, (64, 3, 224, 224), device="t4")


def llama_8b():
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        use_cache=False,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(torch.bfloat16)
    tokens = torch.zeros(1, 4096, dtype=torch.long)
    return fxsize.budget(model, {"input_ids": tokens, "labels": tokens}, device="h100-80gb")


def open_page(browser, path, scheme="light"):
    """A page in a fresh context, which shares no cache, and the seconds until every view is drawn and painted."""
    page = browser.new_page(viewport={"width": 1280, "height": 900}, color_scheme=scheme)
    start = time.perf_counter()
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-ready]")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    return page, time.perf_counter() - start


def cpu_seconds(page):
    """What the page's process has used since it started. A busy machine inflates this far less than the clock."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")
    metrics = session.send("Performance.getMetrics")["metrics"]
    return next(metric["value"] for metric in metrics if metric["name"] == "ProcessTime")


def measure(browser, budget, path, screenshots):
    budget.export(path)
    times, cpu_times = [], []
    for _ in range(OPENINGS):
        page, seconds = open_page(browser, path)
        times.append(seconds)
        cpu_times.append(cpu_seconds(page))
        nodes = page.locator(".node").count()
        page.close()
    for scheme in ("light", "dark") if screenshots else ():
        page, _ = open_page(browser, path, scheme)
        page.screenshot(path=screenshots / f"{path.stem}-{scheme}.png", full_page=True)
        page.close()
    return {
        "model": path.stem,
        "points": len(budget.timeline),
        "ops": len(budget.analysis.ops),
        "nodes shown": nodes,
        "MB": path.stat().st_size / 1e6,
        "seconds": statistics.median(times),
        "CPU seconds": statistics.median(cpu_times),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--screenshots", type=Path, metavar="FOLDER", help="also save each page, light and dark")
    screenshots = parser.parse_args().screenshots
    program = shutil.which("chromium") or sys.exit("This benchmark needs chromium on PATH.")

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program)
        rows = [
            measure(browser, job(), Path(folder, f"{job.__name__}.html"), screenshots)
            for job in (mnist, resnet50, llama_8b)
        ]
    print(tabulate([{**row, "x mnist": row["seconds"] / rows[0]["seconds"]} for row in rows], "keys", floatfmt=".2f"))
    llama = rows[-1]
    met = llama["MB"] * 1e6 < MOST_BYTES and llama["seconds"] < MOST_SECONDS and llama["nodes shown"] < llama["ops"]
    print(f"Llama: folded, under {MOST_BYTES / 1e6:g} MB and under {MOST_SECONDS:g} s: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
