"""Printing, JSON, and bad input."""

import copy
import json

import pytest
import torch
from torch import nn

import fxsize
from benchmarks import peer_accuracy
from benchmarks.cases.mnist import Mnist
from fxsize.results.schema import from_dict


@pytest.fixture(scope="module")
def result():
    return fxsize.compare(Mnist(), (1, 1, 28, 28), device="t4")


def normed():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))


def test_prints_the_figures_their_arithmetic_and_the_bridge(result):
    text = " ".join(str(result).split())
    assert text.startswith("torchsummary says 0.15 MB. A training step peaks at")
    assert "torchsummary 0.00 0.06 0.08 0.15" in text
    assert "2 × 8,380 numbers in 5 rows × 4 bytes 67,040" in text
    assert "21,840 parameters × 4 bytes 87,360" in text
    assert all(f"{line.bytes:+,}" in text for line in result.bridge)
    assert all(name in text for name in ("torchinfo", "Hand recipe", "max_pool2d 2", "log_softmax 1", "Fits on t4"))
    assert "<h4>Ops that hooks never see</h4>" in result._repr_html_()


def test_round_trips_through_json(result):
    data = json.loads(json.dumps(result.to_dict()))
    assert data["kind"] == "comparison"
    again = from_dict(data)
    assert isinstance(again, fxsize.Comparison)
    assert again == result
    assert str(again) == str(result)


def test_the_model_is_untouched():
    model = normed().eval()
    state = copy.deepcopy(model.state_dict())
    fxsize.compare(model, torch.randn(2, 3, 8, 8))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not any(module.training or module._forward_pre_hooks for module in model.modules())


@pytest.mark.filterwarnings("ignore:dropout2d")
@pytest.mark.parametrize(
    ("model", "shape"),
    [(normed(), (3, 8, 8)), (Mnist(), (1, 28, 28)), (nn.Sequential(nn.Linear(784, 10)), (784,))],
    ids=["the job fails", "the job runs", "one vector"],
)
def test_a_shape_without_its_batch_is_named(model, shape):
    with pytest.raises(fxsize.FxsizeError, match="likely cause is a shape without its batch") as caught:
        fxsize.compare(model, shape)
    assert f"{(8, *shape)} for a batch of 8" in str(caught.value)


@pytest.mark.parametrize("inputs", [torch.ones(784), fxsize.Input((784,), batch_dim=None)])
def test_an_input_that_has_no_batch_on_purpose_gets_a_note(inputs):
    result = fxsize.compare(nn.Sequential(nn.Linear(784, 10)), inputs)
    assert "batch-not-first" in {note.code for note in result.notes}


def test_other_failures_are_not_blamed_on_the_batch():
    with pytest.raises(fxsize.FxsizeError, match="Conv2d") as caught:
        fxsize.compare(normed(), (2, 5, 8, 8))
    assert "likely cause" not in str(caught.value)
    with pytest.raises(fxsize.FxsizeError, match="ZeroDivisionError") as caught:
        fxsize.compare(normed(), (2, 3, 8, 8), loss=lambda output: 1 / 0)
    assert "batch" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimiser": "sgd"}, "Unknown option 'optimiser'. Did you mean 'optimizer'"),
        ({"batch_size": 8}, "compare has no batch_size. Its inputs include the batch"),
        ({"mode": "test"}, "Unknown mode"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(fxsize.FxsizeError, match=message):
        fxsize.compare(normed(), (2, 3, 8, 8), **options)


def test_the_benchmark_scores_each_tool(capsys):
    peer_accuracy.report({"mnist": lambda: (Mnist(), (torch.ones(64, 1, 28, 28),), {})})
    printed = capsys.readouterr().out
    assert all(f"\n{tool} " in printed for tool in ("torchsummary", "torchinfo", "hand recipe", "fxsize"))
    assert printed.count("1 of 1") == 4
