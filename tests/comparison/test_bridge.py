"""Each line of the bridge against arithmetic done here, and the sum under every option."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsize
from tests.compat.peers import QUIRKS, Returns, Towers, after_linear

BATCH, WIDTH = 8, 64
OUTPUT = BATCH * WIDTH * 4
WEIGHT, BIAS = WIDTH * WIDTH * 4, WIDTH * 4


def linear():
    return nn.Linear(WIDTH, WIDTH)


def lines_of(model, inputs=(BATCH, WIDTH), device="cpu", **options):
    result = fxsize.compare(model, inputs, device=device, **options)
    assert result.torchsummary.total_bytes + sum(line.bytes for line in result.bridge) == result.budget.peak_bytes
    ours = result.fxsize
    assert ours.input_bytes + ours.pass_bytes + ours.param_bytes == ours.total_bytes == result.budget.peak_bytes
    return {line.code: line.bytes for line in result.bridge}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()

    def forward(self, x):
        return self.layer(x.sin().cos())


def test_a_plain_network_line_by_line():
    # Adam's square root is the peak: parameters, gradients, two moments and one temporary for the weight's root.
    lines = lines_of(nn.Sequential(linear(), nn.ReLU()), device="cuda")
    assert lines.pop("workspaces") > 0
    assert lines.pop("rounding") == 5 * (512 - BIAS) + (512 - 4)
    assert lines == {
        "factor-of-two": -2 * OUTPUT,
        "freed-in-forward": -OUTPUT,  # ReLU saves its output, not its input
        "outside-forward": 4,
        "gradients": WEIGHT + BIAS,
        "optimizer-state": 2 * (WEIGHT + BIAS),
        "temporaries": WEIGHT + BIAS,
    }


def test_in_place_ops_and_views():
    model = nn.Sequential(linear(), nn.ReLU(inplace=True), nn.Flatten(), nn.Identity())
    assert lines_of(model)["in-place-and-views"] == -3 * OUTPUT


def test_parents_and_functional_ops():
    lines = lines_of(nn.Sequential(linear(), Block()))
    assert lines["parents-repeat"] == -OUTPUT
    assert lines["functional-ops"] == 2 * OUTPUT
    assert "in-place-and-views" not in lines


def test_a_functional_result_that_a_module_returns_was_counted():
    assert not {"functional-ops", "parents-repeat"} & lines_of(nn.Sequential(linear(), Returns(torch.sin))).keys()


def test_indices_inside_a_layer():
    lines = lines_of(nn.Sequential(nn.Conv2d(1, 2, 1), nn.MaxPool2d(2)), (4, 1, 8, 8))
    assert lines["inside-layers"] == 4 * 2 * 4 * 4 * 8


def test_four_bytes_assumed():
    lines = lines_of(nn.Sequential(linear()), precision="bf16")
    assert lines["input-dtypes"] == lines["output-dtypes"] == -OUTPUT // 2
    assert lines["parameter-dtypes"] == -(WEIGHT + BIAS) // 2


def test_parameters_doubled_and_missed():
    first, second, unused = linear(), linear(), Returns(torch.sin)
    second.weight, unused.gain = first.weight, nn.Parameter(torch.ones(7))
    lines = lines_of(nn.Sequential(first, second, unused))
    assert (lines["parameters-doubled"], lines["parameters-missed"]) == (-WEIGHT, 7 * 4)


def test_a_buffer_named_bias():
    masked = Returns(torch.sin)
    masked.register_buffer("bias", torch.ones(9))
    lines = lines_of(nn.Sequential(linear(), masked))
    assert (lines["not-parameters"], lines["buffers"]) == (-36, 36)


def test_rows_repeated():
    # One Linear under three parents is called three times: nine rows for three calls.
    assert lines_of(QUIRKS["shared under parents"][0]())["rows-repeated"] == -6 * OUTPUT


def test_inputs_multiplied():
    image = 3 * 64 * 64
    assert lines_of(Towers(), [(1, 3, 64, 64)] * 2)["inputs-multiplied"] == 4 * (2 * image - image * image)


def test_a_tuples_shapes_multiplied():
    lines = lines_of(after_linear(lambda x: (x, x)))
    assert lines["shapes-misread"] == 4 * (2 * BATCH * 512 - 512 * 512)


def test_a_head_that_runs_only_in_training():
    class Auxiliary(Block):
        def forward(self, x):
            return x + self.layer(x) if self.training else x

    assert lines_of(nn.Sequential(linear(), Auxiliary()).eval())["other-mode"] == OUTPUT


def test_checkpointing_and_micro_batches_have_their_own_lines():
    model = nn.Sequential(linear(), Block(), Block(), Block())
    lines = lines_of(model, activation_checkpointing=Block, micro_batches=2)
    assert lines["activation-checkpointing"] == -3 * 2 * OUTPUT
    assert lines["micro-batches"] == -4 * OUTPUT // 2


def own_step(model, optimizer, x, target):
    F.mse_loss(model(x), target).backward()
    optimizer.step()
    optimizer.zero_grad()


def step_without_the_model(model, optimizer, x, target):
    F.mse_loss(model[1](model[0](x)), target).backward()


def test_a_step_is_compared_on_the_arguments_that_it_gives_the_model():
    model, inputs = nn.Sequential(linear(), Block()), [(BATCH, WIDTH)] * 2
    assert lines_of(model, inputs, step=own_step)["other-inputs"] == OUTPUT
    assert fxsize.compare(model, inputs, step=own_step).torchsummary == fxsize.compare(model, inputs[0]).torchsummary


def test_a_step_that_calls_only_parts():
    model, inputs = nn.Sequential(linear(), Block()), [(BATCH, WIDTH)] * 2
    assert lines_of(model, inputs, step=step_without_the_model)["functional-ops"] == 2 * OUTPUT
    result = fxsize.compare(model, inputs, step=step_without_the_model)
    assert "calls only parts of the model" in result.torchsummary.crash
    assert "missed-ops-unavailable" in {note.code for note in result.notes}


def test_inference_has_no_training_lines():
    lines = lines_of(nn.Sequential(linear(), Block()), mode="inference")
    assert not {"gradients", "optimizer-state", "temporaries"} & lines.keys()
    assert lines["freed-in-forward"] == -3 * OUTPUT


def test_sharding():
    model = nn.Sequential(*(Block() for _ in range(8)))
    assert lines_of(model, device="cuda", parallel="fsdp", world_size=8)["parameters-at-peak"] < -4 * WEIGHT


@pytest.mark.parametrize(
    "options",
    [
        {"device": "t4", "precision": "fp16-mixed"},
        {"device": "h100-80gb", "precision": "bf16-mixed", "activation_checkpointing": True},
        {"device": "cuda", "allocator": "expandable_segments:True"},
        {"device": "cuda", "allocator": "roundup_power2_divisions:4", "mode": "inference", "micro_batches": 3},
        {"device": fxsize.Card("tiny", 2**24, (8, 0), context_bytes=0)},
        {"device": "cuda", "parallel": "ddp", "world_size": 2},
        {"device": "cuda", "parallel": "zero1", "world_size": 3},
        {"optimizer": "sgd", "steps": 1},
        {"optimizer": torch.optim.LBFGS},
        {"loss": nn.Sequential(linear(), Returns(torch.sum))},
    ],
    ids=lambda options: "-".join(options),
)
def test_sums_to_the_budgets_peak(options):
    model, options = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), Block(), Block()), {"device": "cpu", **options}
    theirs = fxsize.compare(model, (1000, WIDTH)).torchsummary.total_bytes
    lines = lines_of(model, (1000, WIDTH), **options)
    assert theirs + sum(lines.values()) == fxsize.budget(model, (1000, WIDTH), **options).peak_bytes
