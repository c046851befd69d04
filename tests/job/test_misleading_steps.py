"""Jobs whose recorded steps could give a figure that is right for them, and wrong for the user."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import fxsize
from tests.job.models import Lambda, assert_matches_real_run, codes, mlp

WARNINGS = {"no-backward", "optimizer-not-reached", "memory-grows", "value-random", "autocast-disabled"}


def plain_step(model, optimizer, x):
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def warnings_for(step, **options):
    return codes(fxsize.budget(mlp(), (8, 256), step=step, **options)) & WARNINGS


def test_a_plain_step_gets_no_warning():
    assert warnings_for(plain_step) == warnings_for(None) == set()


def test_a_step_that_moves_the_model_to_the_cpu_is_refused():
    with pytest.raises(fxsize.FxsizeError, match="moved the whole model to the CPU"):
        warnings_for(lambda model, optimizer, x: plain_step(model.to("cpu"), optimizer, x.to("cpu")))


@pytest.mark.parametrize(
    ("steps", "expected"), [(3, {"optimizer-not-reached"}), (4, {"optimizer-not-reached"}), (5, set())]
)
def test_accumulation_that_outlasts_the_steps(steps, expected):
    turns = itertools.count(1)

    def step(model, optimizer, x):
        model(x).sum().backward()
        if next(turns) % 4 == 0:
            optimizer.step()

    assert warnings_for(step, steps=steps) == expected


def test_a_step_without_backward():
    assert warnings_for(lambda model, optimizer, x: model(x)) == {"no-backward"}


def test_a_step_that_leaks():
    kept = []
    assert warnings_for(lambda *arguments: kept.append((plain_step(*arguments), arguments[2] * 2))) == {"memory-grows"}


@pytest.mark.parametrize("draw", [lambda: random.randint(1, 9), lambda: int(torch.randint(1, 9, ()))])
def test_sizes_drawn_at_random(draw):
    assert warnings_for(lambda model, optimizer, x: plain_step(model, optimizer, x.repeat(draw(), 1))) == {
        "value-random"
    }


@pytest.mark.skipif(torch.cuda.is_available(), reason="autocast switches itself off only without a GPU")
@pytest.mark.filterwarnings("ignore")
def test_an_autocast_made_before_the_call():
    assert warnings_for(torch.autocast("cuda")(plain_step)) == {"autocast-disabled"}


class Remembering(torch.optim.Optimizer):
    def __init__(self, parameters, copies):
        super().__init__(parameters, {})
        self.copies = copies

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            if not self.state[parameter]:
                self.state[parameter]["past"] = [parameter.detach().clone() for _ in range(self.copies)]


def test_an_optimizer_whose_settings_are_attributes():
    model = mlp()
    optimizer = Remembering(model.parameters(), copies=5)
    result = assert_matches_real_run(model, (8, 256), optimizer=optimizer)
    assert result.breakdown["optimizer_state"] == 5 * result.breakdown["parameters"]
    assert not optimizer.state


def test_hooks_and_attributes_of_parameters_count():
    model = mlp()
    plain = fxsize.budget(model, (8, 256), device="cpu", optimizer="sgd")
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    assert fxsize.budget(model, (8, 256), device="cpu", optimizer="sgd").peak_bytes < 0.8 * plain.peak_bytes
    model[0].weight.master = torch.zeros(2**20)
    assert fxsize.budget(model, (8, 256), device="cpu").breakdown["buffers"] == 2**22


def test_micro_batches_say_what_was_split():
    result = fxsize.budget(mlp(), (128, 8, 256), micro_batches=4)
    assert result.settings["micro_batches"] == "4, the first of 32×8×256"


@pytest.mark.parametrize(
    "forward",
    [
        lambda layer, x: layer(x if x.data_ptr() == (x + 1).data_ptr() else x.repeat(8, 1)),
        lambda layer, x: layer(x.repeat(int(x.new([8])), 1)),
        lambda layer, x: layer(x.repeat(int(torch.arange(9)[range(7, 9)].max()), 1)),
        lambda layer, x: layer(x) + len(x.clone().untyped_storage().resize_(2**24)),
    ],
    ids=["data_ptr", "new", "range", "resize_"],
)
def test_memory_and_values_reached_by_side_doors(forward):
    assert_matches_real_run(Lambda(forward), torch.randn(512, 64), 0.02)


def test_labels_are_floats_where_the_loss_needs_them():
    def step(model, optimizer, x, labels):
        F.linear(labels, model(x)).sum().backward()

    assert fxsize.budget(mlp(), [(8, 256), (8, 256)], step=step).settings["inputs"].endswith("labels: 8×256 float32")


def test_ctc_and_sparse_products_at_real_sizes():
    def ctc(layer, x):
        log_probs = layer(x).repeat(1, 1, 80).log_softmax(-1)
        return F.ctc_loss(log_probs, torch.ones(32, 50, dtype=torch.long, device=x.device), [500] * 32, [50] * 32)

    def propagate(layer, x):
        edges = torch.arange(len(x), device=x.device).repeat(2, 1)
        return torch.sparse_coo_tensor(edges, x[:, 0], (len(x), len(x)), check_invariants=False) @ layer(x)

    assert fxsize.budget(Lambda(ctc), (500, 32, 64)).peak_bytes > 3 * 500 * 32 * 5120 * 4
    assert fxsize.budget(Lambda(propagate), (2_000_000, 64)).peak_bytes > 3 * 2_000_000 * 64 * 4
