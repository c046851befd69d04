import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxsize
from fxsize.internals import fsdp
from fxsize.units import GIB
from tests.parallel.nets import BLOCK_BYTES, BLOCKS, MODEL_BYTES, STRATEGIES, WIDTH, Block, budget, codes, most, stack


def test_ddp_adds_buckets_the_size_of_the_gradients():
    alone, result = budget(stack(), world_size=1), budget(stack(), parallel="ddp")
    assert result.breakdown["gradient_buckets"] == MODEL_BYTES
    assert result.peak_bytes == alone.peak_bytes + MODEL_BYTES


def test_gradients_as_bucket_views_are_counted_once():
    result = budget(stack(), parallel=fxsize.DDP(gradient_as_bucket_view=True))
    assert (result.breakdown["gradient_buckets"], result.breakdown["gradients"]) == (MODEL_BYTES, 0)


def test_ddp_reduces_once_for_all_micro_batches(monkeypatch):
    from fxsize.job.parallel.ddp import ReplicatedRank

    reduce, calls = ReplicatedRank._reduce, []
    monkeypatch.setattr(ReplicatedRank, "_reduce", lambda rank, _, bucket: calls.append(1) or reduce(rank, _, bucket))
    budget(stack(), parallel="ddp", micro_batches=4, steps=1)
    assert len(calls) == 1


@pytest.mark.parametrize("parallel", STRATEGIES)
def test_frozen_parameters_have_no_buckets_or_state(parallel):
    model = stack()
    model[1:].requires_grad_(False)
    result = budget(model, parallel=parallel)
    assert 0 < most(result, "gradient_buckets") <= BLOCK_BYTES
    assert 0 < most(result, "optimizer_state") <= 2 * BLOCK_BYTES + 8
    assert result.trainable_params == BLOCK_BYTES // 4


def test_zero_reports_the_rank_with_most_state_where_that_is_not_rank_0():
    # Dealt out to two ranks: 5 | 4, 4.
    model = nn.Sequential(*(nn.Linear(rows, columns, bias=False) for rows, columns in ((400, 100), (100, 400))))
    model.append(nn.Linear(400, 125, bias=False))
    result = budget(model, inputs=(2, 400), parallel="zero1", world_size=2)
    assert most(result, "optimizer_state") == 2 * 4 * 80_000 + 8
    assert any("rank 1" in note.message for note in result.notes)


def test_zero_with_more_ranks_than_parameters_keeps_the_largest():
    result = budget(stack(), parallel="zero1", world_size=1024)
    assert most(result, "optimizer_state") == 2 * 4 * WIDTH * WIDTH + 4


@pytest.mark.parametrize("parallel", ["zero1", "fsdp"])
@pytest.mark.parametrize(
    ("make", "copies"),
    [
        (lambda model: "adagrad", 1),
        (lambda model: torch.optim.RMSprop, 1),
        (lambda model: functools.partial(torch.optim.AdamW, fused=True), 2),
        (lambda model: lambda _: torch.optim.SGD(model.parameters(), momentum=0.9), 1),
        (lambda model: torch.optim.Adam([{"params": half.parameters()} for half in (model[:2], model[2:])]), 2),
    ],
    ids=["name", "class", "partial", "closure", "instance"],
)
def test_every_form_of_optimizer_has_its_state_sharded(parallel, make, copies):
    model = stack()
    result = budget(model, parallel=parallel, world_size=2, optimizer=make(model))
    assert most(result, "optimizer_state") == pytest.approx(copies * MODEL_BYTES / 2, rel=0.001)


@pytest.mark.parametrize("parallel", STRATEGIES)
def test_counts_and_files_are_those_of_the_whole_job(parallel):
    alone, result = budget(stack(), world_size=1), budget(stack(), parallel=parallel)
    for name in ("total_params", "weights_file_bytes", "checkpoint_file_bytes"):
        assert getattr(result, name) == getattr(alone, name)
    assert len(result.analysis.ops) == len(alone.analysis.ops)


def test_fsdp_never_holds_the_whole_model_while_it_shards():
    result = budget(stack(), parallel="fsdp")
    setup = [point.allocated_bytes for point in result.timeline if point.phase == "setup"]
    assert max(setup) == MODEL_BYTES // 4 + result.breakdown["inputs"]
    assert "fsdp-sharded-loading" in codes(result)
    assert result.settings["wrapped"] == "4 × Block and the root"


def test_fsdp_pads_shards():
    result = budget(nn.Linear(WIDTH, 10, bias=False), parallel="fsdp")
    assert result.breakdown["parameters"] == 4 * 3 * WIDTH
    assert "fsdp-root-only" in codes(result)


@pytest.mark.parametrize(
    ("settings", "blocks", "from_2_16"),
    [
        (fxsize.FSDP(), 3, 2),  # a block's weights, its flat buffer, and that of the block before
        (fxsize.FSDP(reshard_after_forward=False), BLOCKS + 2, BLOCKS + 1),
        (fxsize.FSDP(wrap=False), 2 * BLOCKS, 2 * BLOCKS),
        (fxsize.FSDP(param_dtype=torch.bfloat16), 1.5, 1.125),
    ],
)
def test_fsdp_gathers_what_its_settings_say(settings, blocks, from_2_16):
    if torch.__version__ >= "2.16":  # which frees the buffer of the block before ahead of the next copy
        blocks = from_2_16
    assert most(budget(stack(), parallel=settings), "gather_buffers") == blocks * BLOCK_BYTES


def test_mixed_precision_becomes_a_policy_with_fp32_reduction():
    seen = set()

    class Watched(Block):
        def forward(self, x):
            seen.add((self.linear.weight.dtype, torch.is_autocast_enabled("cuda")))
            return super().forward(x)

    model = nn.Sequential(Watched(), Watched())
    result = budget(model, parallel="fsdp", precision="bf16-mixed", device="cuda")
    assert seen == {(torch.bfloat16, False)}
    assert most(result, "gradient_buckets") == BLOCK_BYTES
    halved = budget(model, parallel=fxsize.FSDP(reduce_dtype=torch.bfloat16), precision="bf16-mixed")
    assert most(halved, "gradient_buckets") == BLOCK_BYTES // 2


@pytest.mark.parametrize("parallel", STRATEGIES)
def test_a_gradient_scaler_does_not_skip_the_steps(parallel):
    options = {"parallel": parallel, "device": "t4"}
    scaled, plain = budget(stack(), precision="fp16-mixed", **options), budget(stack(), **options)
    assert most(scaled, "optimizer_state") == most(plain, "optimizer_state") > 0


def test_fsdp_allocates_on_side_streams_which_have_their_own_pools():
    trace = budget(stack(), parallel="fsdp", device="cuda")._trace
    streams = {
        category: {one.stream for one in trace.allocations if one.category == category}
        for category in ("gather_buffers", "gradients", "activations")
    }
    assert streams["activations"] == {0}
    assert len(streams["gather_buffers"] | streams["gradients"]) == 3


@pytest.mark.parametrize("fused", [False, True])
def test_the_short_cut_for_lists_of_shards_changes_nothing(fused, monkeypatch):
    options = {"optimizer": functools.partial(torch.optim.AdamW, fused=fused or None), "device": "cuda"}
    quick = budget(stack(), parallel="fsdp", **options)
    monkeypatch.setattr(fsdp, "_ELEMENTWISE", [])
    slow = budget(stack(), parallel="fsdp", **options)
    assert quick == slow
    assert quick.timeline == slow.timeline


def test_blocks_that_share_weights_are_left_to_the_root():
    model = stack()
    model[1].linear = model[0].linear
    result = budget(model, parallel="fsdp")
    assert result.breakdown["parameters"] == 3 * BLOCK_BYTES // 4
    assert result.settings["wrapped"] == "2 × Block and the root"
    assert "fsdp-tied-in-root" in codes(result)


@pytest.mark.parametrize("parallel", STRATEGIES)
def test_code_that_reads_weights_still_sees_their_values(parallel):
    seen = set()

    class Reader(Block):
        def forward(self, x):
            seen.add(self.linear.bias.sum().item())
            return super().forward(x)

    model = nn.Sequential(Reader(), Reader())
    for block in model:
        nn.init.ones_(block.linear.bias)
    budget(model, parallel=parallel, world_size=3, optimizer="sgd")
    assert seen == {WIDTH}


@pytest.mark.parametrize("parallel", STRATEGIES)
def test_a_step_can_use_the_process_group(parallel):
    seen = set()

    def step(model, optimizer, x):
        loss = model(x).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())
        dist.all_gather([torch.empty_like(x) for _ in range(4)], x)
        dist.barrier()
        seen.add((dist.get_world_size(), hasattr(model, "no_sync")))

    result = budget(stack(), parallel=parallel, step=step)
    assert seen == {(4, parallel != "fsdp")}
    assert result.peak_bytes == pytest.approx(budget(stack(), parallel=parallel).peak_bytes, rel=0.01)


def test_inference_is_replicated_or_sharded():
    alone = budget(stack(), mode="inference", world_size=1)
    replicated = budget(stack(), mode="inference", parallel="ddp")
    assert replicated.peak_bytes == alone.peak_bytes
    assert "replicas-only" in codes(replicated)
    assert budget(stack(), mode="inference", parallel="fsdp").breakdown["parameters"] == MODEL_BYTES // 4


def test_sync_batch_norm_runs_as_batch_norm():
    plain, synced = (stack().append(kind(WIDTH)) for kind in (nn.BatchNorm1d, nn.SyncBatchNorm))
    result = budget(synced, parallel="ddp", device="cuda")
    assert result.peak_bytes == budget(plain, parallel="ddp", device="cuda").peak_bytes
    assert "sync-batch-norm-as-plain" in codes(result)


def test_nccl_is_a_stated_allowance_that_counts_against_the_card():
    alone, result = budget(stack(), device="t4", world_size=1), budget(stack(), device="t4", parallel="ddp")
    assert result.context_bytes == alone.context_bytes + GIB
    assert result.headroom_bytes == result.capacity_bytes - result.reserved_bytes - result.context_bytes
    assert "nccl-allowance" in codes(result)
    assert budget(stack(), parallel="ddp").context_bytes == 0


@pytest.mark.parametrize("parallel", STRATEGIES)
def test_the_work_does_not_grow_with_the_number_of_ranks(parallel):
    few, many = (budget(stack(), parallel=parallel, world_size=size, device="cuda")._trace for size in (8, 1024))
    assert many.allocations[-1].tick <= few.allocations[-1].tick
