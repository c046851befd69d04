import concurrent.futures
import threading

import pytest
import torch
import torch.distributed as dist

import fxsize
from tests.parallel.nets import STRATEGIES, budget, stack


@pytest.fixture
def own_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("parallel", STRATEGIES)
def test_nothing_is_left_behind_even_by_a_failure(parallel):
    def failing(model, optimizer, x):
        model(x)
        raise ValueError("stop")

    model, resize = stack(), torch.UntypedStorage.resize_
    before = [(type(one), one.shape, one.data_ptr()) for one in model.parameters()]
    budget(model, parallel=parallel)
    with pytest.raises(fxsize.FxsizeError, match="stop"):
        budget(model, parallel=parallel, step=failing)
    assert not dist.is_initialized()
    assert torch.UntypedStorage.resize_ is resize
    assert type(model) is torch.nn.Sequential
    assert [(type(one), one.shape, one.data_ptr()) for one in model.parameters()] == before


@pytest.mark.parametrize("parallel", STRATEGIES)
def test_the_callers_group_works_during_and_after_a_budget(parallel, own_group):
    def real_work():
        value = torch.ones(2)
        dist.all_reduce(value)
        return dist.group.WORLD, dist.get_world_size(), value.tolist()

    seen = []
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:

        def step(model, optimizer, x):
            seen.append((dist.get_world_size(), other_thread.submit(real_work).result()))

        budget(stack(), parallel=parallel, step=step, steps=1)
    assert seen == [(4, (own_group, 1, [1.0, 1.0]))]
    assert real_work() == (own_group, 1, [1.0, 1.0])


def test_a_model_that_the_caller_has_wrapped_is_wrapped_once(own_group):
    result = budget(torch.nn.parallel.DistributedDataParallel(stack()), parallel="ddp")
    assert result.peak_bytes == budget(stack(), parallel="ddp").peak_bytes
    assert "ddp-unwrapped" not in {note.code for note in result.notes}


@pytest.mark.parametrize("pair", [("fsdp", "fsdp"), ("ddp", "fsdp")])
def test_two_budgets_at_once_are_both_right(pair):
    def run(parallel, world_size, meet):
        def step(model, optimizer, x):
            meet()
            model(x).mean().backward()
            meet()
            optimizer.step()
            optimizer.zero_grad()

        return budget(stack(), parallel=parallel, world_size=world_size, step=step, device="cuda")

    barrier = threading.Barrier(2, timeout=120)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, pair, (2, 8), [barrier.wait] * 2))
    assert together == [run(parallel, size, lambda: None) for parallel, size in zip(pair, (2, 8), strict=True)]
    assert together[0].peak_bytes != together[1].peak_bytes
