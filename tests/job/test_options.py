"""Each option of `budget`, against a real run on the CPU."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsize
from fxsize import Input
from fxsize.job.blocks import repeated_blocks
from fxsize.job.optimizers import OPTIMIZERS
from tests.job.models import Block, Lambda, assert_matches_real_run, blocks, codes, mlp

MLP_BYTES = 4 * (256 * 512 + 512 + 512 * 256 + 256)


@pytest.mark.parametrize("name", sorted(set(OPTIMIZERS) - {"sparseadam", "lbfgs"}))
def test_every_optimizer(name):
    assert_matches_real_run(mlp(), (8, 256), optimizer=name)


@pytest.mark.parametrize("name", ["sparseadam", "sgd"])
def test_sparse_gradients(name):
    assert_matches_real_run(nn.Embedding(5000, 64, sparse=True), torch.randint(5000, (64, 32)), 0.02, optimizer=name)


def test_lbfgs_keeps_a_history_and_says_that_it_depends_on_values():
    result = fxsize.budget(mlp(), (8, 256), device="cpu", optimizer=functools.partial(torch.optim.LBFGS, max_iter=2))
    assert result.breakdown["optimizer_state"] >= 2 * MLP_BYTES
    assert "optimizer-depends-on-values" in codes(result)


@pytest.mark.parametrize("settings", [{"fused": True}, {"foreach": True}, {"amsgrad": True}])
def test_optimizer_from_a_callable(settings):
    assert_matches_real_run(mlp(), (8, 256), optimizer=functools.partial(torch.optim.AdamW, **settings))


def test_an_optimizer_instance_gives_its_groups_and_settings():
    model = mlp()
    groups = [{"params": model[0].parameters(), "momentum": 0.9}, {"params": model[2].parameters()}]
    result = assert_matches_real_run(model, (8, 256), optimizer=torch.optim.SGD(groups, lr=0.1))
    assert result.breakdown["optimizer_state"] == 4 * (256 * 512 + 512)


def test_a_callable_may_pick_parameters_from_the_callers_model():
    model = mlp()
    result = fxsize.budget(model, (8, 256), device="cpu", optimizer=lambda _: torch.optim.Adam(model[2].parameters()))
    assert result.breakdown["optimizer_state"] == 2 * 4 * (512 * 256 + 256) + 2 * 4


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "fp16-mixed", "bf16-mixed"])
def test_every_precision(precision):
    result = assert_matches_real_run(blocks(2), (256, 64), precision=precision)
    assert result.breakdown["parameters"] == result.total_params * (2 if precision in ("fp16", "bf16") else 4)


def test_a_loss_that_captures_its_targets():
    targets = torch.randint(256, (2048,))
    assert_matches_real_run(mlp(), (2048, 256), 0.02, loss=lambda output: F.cross_entropy(output, targets))


@pytest.mark.parametrize("batch", [2048, 2050])
def test_micro_batches_split_the_whole_batch(batch):
    result = assert_matches_real_run(blocks(), (batch, 64), micro_batches=4)
    assert result.breakdown["inputs"] == batch * 64 * 4
    assert result.peak_bytes < 0.6 * fxsize.budget(blocks(), (batch, 64), device="cpu").peak_bytes


def test_micro_batches_follow_batch_dim():
    seen = []

    def loss(output):
        seen.append(tuple(output.shape))
        return output.sum()

    fxsize.budget(blocks(1), Input((5, 8, 64), batch_dim=1), micro_batches=2, loss=loss, steps=1)
    assert seen == [(5, 4, 64), (5, 4, 64)]


@pytest.mark.parametrize("selection", [True, Block, [Block], "Block", "[0-3]", ["0", "1", "2", "3"]])
def test_activation_checkpointing(selection):
    result = assert_matches_real_run(blocks(), (2048, 64), activation_checkpointing=selection)
    assert result.settings["activation_checkpointing"].startswith("4 × Block")
    assert result.peak_bytes < 0.8 * fxsize.budget(blocks(), (2048, 64), device="cpu").peak_bytes


def test_repeated_blocks_are_found_inside_stages():
    model = nn.Sequential(nn.Linear(64, 64), blocks(2), blocks(3))
    assert list(repeated_blocks(model)) == ["1.0", "1.1", "2.0", "2.1", "2.2"]


def test_frozen_parameters_have_no_gradients_or_state():
    model = mlp()
    model[0].requires_grad_(False)
    result = assert_matches_real_run(model, (8, 256))
    assert result.breakdown["gradients"] == 4 * result.trainable_params == 4 * (512 * 256 + 256)


def test_inference_keeps_nothing_for_backward():
    result = assert_matches_real_run(blocks(), (2048, 64), mode="inference")
    assert result.breakdown["gradients"] == result.breakdown["optimizer_state"] == 0
    assert result.checkpoint_file_bytes is None


@pytest.mark.parametrize("guard", [torch.no_grad, torch.inference_mode])
def test_a_forward_that_leaves_autograd_for_a_while(guard):
    def forward(layer, x):
        with guard():
            scale = F.linear(F.dropout(x, 0.5), x).softmax(-1).amax()
        return layer(x) * scale.clone()

    assert_matches_real_run(Lambda(forward), (512, 64))


@pytest.mark.parametrize("precision", [None, "bf16-mixed"])
def test_the_users_own_step(precision):
    def step(model, optimizer, x, target):
        optimizer.zero_grad(set_to_none=False)
        F.cross_entropy(model(x), target).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    result = assert_matches_real_run(mlp(), ((1024, 256), (1024,)), step=step, precision=precision)
    assert result.settings["inputs"] == "x: 1024×256 float32, target: 1024 int64"


def test_a_tensor_passed_twice_counts_once():
    def step(model, optimizer, x, target):
        F.mse_loss(model(x), target).backward()

    x = torch.randn(64, 256)
    assert fxsize.budget(mlp(), (x, x), device="cpu", step=step).breakdown["inputs"] == x.nbytes


def test_a_slice_of_a_data_set_counts_as_itself():
    batch = torch.zeros(1000, 256)[:8]
    assert fxsize.budget(mlp(), batch, device="cpu").breakdown["inputs"] == batch.nbytes


def test_a_shape_takes_the_dtype_that_the_model_needs():
    tokens = nn.Sequential(nn.Embedding(100, 256), mlp())
    assert assert_matches_real_run(tokens, (8, 32)).settings["inputs"].endswith("int64")
    assert fxsize.budget(mlp().half(), (8, 256)).settings["inputs"].endswith("float16")


@pytest.mark.parametrize("device", ["cpu", "t4"])
def test_every_account_sums_to_the_peak(device):
    result = fxsize.budget(blocks(), (2048, 64), device=device)
    for account in (result.breakdown, result.by_module, result.by_op):
        assert sum(account.values()) == result.peak_bytes
    highest = max(result.timeline, key=lambda point: point.allocated_bytes)
    assert (highest.allocated_bytes, dict(highest.breakdown)) == (result.peak_bytes, dict(result.breakdown))
    assert (highest.phase, highest.module, highest.op) == (result.peak_phase, result.peak_module, result.peak_op)
    assert result.peak_phase == "backward"
    assert result.peak_module.startswith("3")


def test_a_job_that_does_not_fit_gets_its_full_peak_and_the_op_that_runs_out():
    small, large = (fxsize.budget(blocks(), (4_000_000, 64), device=size) for size in ("4GB", "80GB"))
    assert (small.fits, large.fits, fxsize.budget(blocks(), (8, 64)).fits) == (False, True, None)
    assert small.peak_bytes == pytest.approx(large.peak_bytes, rel=1e-3)
    assert small.headroom_bytes < 0
    assert small.out_of_memory_at.phase == "forward"
    assert large.out_of_memory_at is None
