"""A step written for a GPU runs unchanged on a machine without one."""

import pytest
import torch
import torch.nn.functional as F

import fxsize
from tests.job.models import Lambda, assert_matches_real_run, codes, mlp

INPUTS = ((8, 256), (8,))


def test_a_mixed_precision_step_with_a_scaler():
    class_weights, seen = torch.rand(256), []

    def step(model, optimizer, x, y):
        scaler, start = torch.amp.GradScaler("cuda"), torch.cuda.Event(enable_timing=True)
        start.record()
        x, y = x.cuda(non_blocking=True), y.to("cuda")
        with torch.autocast("cuda"):
            output = model(x)
            loss = F.cross_entropy(output, y, weight=class_weights.cuda())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        assert isinstance(loss.item(), float)
        assert float(f"{loss:.3f}") > 0
        seen.append((output.dtype, output.device.type, output.is_cuda, output.detach().cpu().numpy().shape))

    result = fxsize.budget(mlp(), INPUTS, step=step, device="t4")
    assert seen == [(torch.float16, "cuda", True, (8, 256))] * 3
    assert result.breakdown["optimizer_state"] == 2 * result.breakdown["parameters"]


@pytest.mark.parametrize(
    ("make", "on_card"),
    [
        (lambda: torch.zeros(2**28), False),
        (lambda: torch.zeros(2**28).exp().half(), False),
        (lambda: torch.zeros(2**28, device="cuda"), True),
        (lambda: torch.zeros(2**28).pin_memory().to(0), True),
        (lambda: torch.zeros(2**28).type(torch.zeros(1).cuda().type()), True),
        (lambda: torch.ones(1).cuda().expand(2**28).to("cuda", torch.float32, False, True), True),
        (lambda: torch.ones(1).cuda().new_zeros(2**28), True),
        (lambda: torch.ones(1).cuda().cpu().new_zeros(2**28), False),
    ],
)
def test_only_tensors_on_the_card_cost_it_anything(make, on_card):
    def step(model, optimizer, x, y):
        assert make().is_cuda == on_card

    assert (fxsize.budget(mlp(), INPUTS, step=step).peak_bytes >= 2**30) == on_card


def test_a_default_device_inside_the_step():
    def step(model, optimizer, x, y):
        with torch.device("cuda"):
            torch.zeros(2**28)

    assert fxsize.budget(mlp(), INPUTS, step=step).peak_bytes >= 2**30


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_hears_the_targets_name(device):
    def forward(layer, x):
        assert x.device.type == device
        with torch.autocast(x.device.type, dtype=torch.bfloat16):
            output = layer(x + torch.ones(64, device=x.device))
        assert output.dtype == torch.bfloat16
        return output

    assert fxsize.budget(Lambda(forward), (8, 64), device=device).peak_bytes > 0


def test_cuda_code_is_refused_for_a_cpu_target():
    with pytest.raises(fxsize.FxsizeError, match="puts a tensor on cuda.*the target is the CPU"):
        fxsize.budget(Lambda(lambda layer, x: layer(x.cuda())), (8, 64), device="cpu")


def test_a_cpu_tensor_mixed_with_the_cards_is_counted_and_noted():
    result = fxsize.budget(Lambda(lambda layer, x: layer(x) + torch.zeros(64)), (8, 64))
    assert "host-tensor-on-card" in codes(result)


def test_empty_cache_lowers_reserved_memory():
    def reserved(between):
        def step(model, optimizer, x, y):
            torch.empty(2**27, device="cuda")
            between()
            torch.empty(2**28, device="cuda")

        return fxsize.budget(mlp(), INPUTS, step=step, steps=1).reserved_bytes

    assert reserved(lambda: None) - reserved(lambda: torch.cuda.empty_cache()) == 2**29


@pytest.mark.parametrize("move", [lambda x: x.to("cuda:1"), lambda x: x.cuda(1), lambda x: x.to(1)])
def test_a_second_card_is_noted(move):
    assert "cards-merged" in codes(fxsize.budget(Lambda(lambda layer, x: layer(move(x))), (8, 64)))
    assert "cards-merged" not in codes(fxsize.budget(Lambda(lambda layer, x: layer(x.cuda(0))), (8, 64)))


def test_a_scaler_that_is_made_in_each_step_is_freed():
    def step(model, optimizer, x):
        scaler = torch.amp.GradScaler("cuda")
        scaler.scale(model(x).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    assert "memory-grows" not in codes(fxsize.budget(mlp(), (8, 256), step=step))


def test_gradients_for_each_sample():
    def step(model, optimizer, x):
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        gradient = torch.func.grad(lambda weights, x: torch.func.functional_call(model, weights, x).sum())
        for name, of_samples in torch.func.vmap(gradient, (None, 0))(weights, x).items():
            model.get_parameter(name).grad = of_samples.mean(0)
        optimizer.step()

    on_cpu = assert_matches_real_run(mlp(), (32, 256), step=step)
    assert fxsize.budget(mlp(), (32, 256), step=step).peak_bytes > on_cpu.peak_bytes
