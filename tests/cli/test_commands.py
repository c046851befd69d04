import json

import pytest
import torch

import fxsize
from fxsize.cards.catalog import ROWS

OPS = "ops net.py:Net -i 8,64"


def test_ops_of_the_mnist_network(run):
    line = "ops benchmarks.cases.mnist:Mnist --input 1x1x28x28 --json"
    data = run(line).data
    assert (len(data["ops"]), data["total_params"], data["peak_activation_bytes"]) == (13, 21_840, 28_800)
    assert run(line, "-p", "fp16").data["peak_activation_bytes"] == 14_400
    assert run(line, "--tracer", "concrete").data["tracer"] == "concrete"
    assert run(line, "--run-on", "cpu").data["ops"] == data["ops"]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--format latex --depth 1", {"format": "latex", "depth": 1}),
        ("--format markdown --columns shape,flops", {"format": "markdown", "columns": ["shape", "flops"]}),
        ("--format text --sort flops --top 2", {"sort": "flops", "top": 2}),
        ("--format text --min-bytes 4KiB", {"min_bytes": 4096}),
    ],
)
def test_table_flags(run, net, flags, options):
    assert run(f"{OPS} {flags}").out.rstrip() == fxsize.analyze(net.Net(), (8, 64)).table(**options).rstrip()


def test_the_printed_analysis_follows_the_table_flags(run):
    assert "Kernel " not in run(OPS).out
    text = run(f"{OPS} --columns kernel_size,params --depth 1").out
    assert "Kernel " in text and "blocks" in text and "down" not in text.partition("Ops")[2]
    assert "Did you mean 'flops'" in run(f"{OPS} --sort flop").error


@pytest.mark.parametrize("command", ["ops", "budget", "compare", "measure"])
def test_report_prints_what_the_command_printed(run, command):
    printed = run(f"{command} net.py:Net -i 8,64 --out saved.json").out
    assert printed and run("report saved.json").out == printed


def test_report_of_a_budget(run, folder):
    saved = run("budget net.py:Net -i 9000000,64 -d t4 --json --out saved.json").data
    assert run("report saved.json --json").data == saved
    assert run("report saved.json --check --out page.html").status == 3
    assert "Does not fit" in (folder / "page.html").read_text(encoding="utf-8")
    assert run("report saved.json --sort flops --top 1 --format markdown").out.count("Linear") == 1
    assert "Choose from" in run("report saved.json --out graph.dot").error


def test_report_refuses_what_it_cannot_read(run, write):
    write("newer.json", json.dumps({"schema_version": 99, "kind": "budget"}))
    assert "99" in run("report newer.json").error
    assert "is not JSON" in run("report net.py").error
    assert "Cannot read none.json" in run("report none.json").error
    run(f"{OPS} --out ops.json")
    assert "--check needs a budget" in run("report ops.json --check").error


def test_cards(run):
    text = run("cards").out
    assert all(row.name in text for row in ROWS)
    [card] = run("cards --json", "NVIDIA A100-SXM4-80GB").data["cards"]
    budget = run("budget net.py:Net -i 8,64 -d a100-80gb --json").data
    assert (card["memory_bytes"], card["context_bytes"]) == (budget["capacity_bytes"], budget["context_bytes"])
    assert [card["name"] for card in run("cards a100 --json").data["cards"]] == ["a100-40gb", "a100-80gb"]
    assert "'rtx-4090'" in run("cards rtx-4099").error


def test_checkpoint(run, net):
    model = net.Net()
    torch.save({"model": model.state_dict(), "ema": net.Net(classes=3).state_dict(), "epoch": 7}, "run.pt")
    alone = run("checkpoint run.pt --key model --json").data
    assert (alone["total_params"], alone["epoch"]) == (sum(p.numel() for p in model.parameters()), 7)
    assert run("checkpoint run.pt net.py:Net --key model --check").status == 0
    assert run("checkpoint run.pt --key ema net.py:Net --arg classes=3 --check").status == 0
    outcome = run("checkpoint run.pt net.py:Net --key ema --check")
    assert outcome.status == 3 and "head.weight" in outcome.out
    assert "--check needs a MODEL" in run("checkpoint run.pt --check").error


def test_compare(run, net):
    expected = fxsize.compare(net.Net(), (8, 64), optimizer="sgd", device="cpu").to_dict()
    data = run("compare net.py:Net -i 8,64 --optimizer sgd -d cpu --json").data
    assert (data["torchsummary"], data["bridge"]) == (expected["torchsummary"], expected["bridge"])
    assert run("compare net.py:Net -i 9000000,64 -d t4 --check").status == 3
