import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader, TensorDataset

from fxsize import FxsizeError, load_checkpoint, save_checkpoint
from tests.checkpoints.nets import named, net, notes, same, snapshot, trained

WRAPS = {"plain": lambda m: m, "parallel": nn.DataParallel, "compiled": lambda m: torch.compile(m, backend="eager")}
SCHEDULES = {
    "multi-step": lambda o: schedules.MultiStepLR(o, [2, 4, 4, 7]),
    "exponential": lambda o: schedules.ExponentialLR(o, 0.9),
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 12),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    "lambda": lambda o: schedules.LambdaLR(o, lambda epoch: np.cos(epoch / 20)),
    "one-cycle": lambda o: schedules.OneCycleLR(o, 0.5, total_steps=20),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.01, 0.5, step_size_up=3),
    "sequential": lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.StepLR(o, 2)], [3]),
    "chained": lambda o: schedules.ChainedScheduler([schedules.LinearLR(o), schedules.ExponentialLR(o, 0.9)]),
}
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")


class Run:
    def __init__(self, seed, wrap="plain"):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        self.model = WRAPS[wrap](net())
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=4)
        self.parts = {"optimizer": optimizer, "scheduler": SCHEDULES["lambda"](optimizer), "scaler": scaler}

    def train(self, epochs):
        optimizer, scheduler, scaler = self.parts.values()
        data = TensorDataset(torch.arange(96.0).reshape(24, 4).sin(), torch.arange(24) % 3)
        for _ in range(epochs):
            for inputs, labels in DataLoader(data, 8, shuffle=True):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):  # so that the scale decides which steps are skipped
                    outputs = self.model(inputs + random.random() * np.random.randn())
                scaler.scale(nn.functional.cross_entropy(outputs.float(), labels)).backward()
                scaler.step(optimizer)
                scaler.update()
            scheduler.step()
        return self


@pytest.mark.parametrize(
    ("first", "second"),
    [("plain", "plain"), ("parallel", "plain"), ("plain", "parallel"), ("compiled", "plain"), ("plain", "compiled")],
)
def test_a_resumed_run_is_bit_identical(tmp_path, first, second):
    unbroken = Run(0).train(6)
    broken = Run(0, first).train(3)
    save_checkpoint(broken.model, tmp_path / "a", epoch=3, **broken.parts)
    resumed = Run(1, second)
    result = load_checkpoint(resumed.model, tmp_path / "a", restore_rng=True, **resumed.parts)
    assert (result.epoch, result.restored) == (3, ("optimizer", "scheduler", "scaler", "rng"))
    assert same(resumed.train(3).model, unbroken.model)


@pytest.mark.parametrize("left_out", ["optimizer", "scheduler", "scaler", "restore_rng"])
def test_each_part_matters_to_that_run(tmp_path, left_out):
    broken = Run(0).train(3)
    save_checkpoint(broken.model, tmp_path / "a", **broken.parts)
    broken.train(3)
    resumed = Run(1)
    load_checkpoint(resumed.model, tmp_path / "a", **{**resumed.parts, "restore_rng": True, left_out: None})
    assert not same(resumed.train(3).model, broken.model)


def test_a_home_made_checkpoint_resumes_too(saved):
    broken = Run(0).train(3)
    content = {f"my_{i}": part.state_dict() for i, part in enumerate([broken.model, *broken.parts.values()])}
    content.update(rng_state=torch.get_rng_state(), random={"py": random.getstate(), "np": np.random.get_state()})
    path = saved(content)
    broken.train(3)
    resumed = Run(1)
    load_checkpoint(resumed.model, path, restore_rng=True, **resumed.parts)
    assert same(resumed.train(3).model, broken.model)


def test_saving_and_loading_draw_no_random_numbers(tmp_path):
    model = net()
    before = torch.get_rng_state(), random.getstate()
    save_checkpoint(model, tmp_path / "a")
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    torch.rand(1)
    later = torch.get_rng_state()
    load_checkpoint(model, tmp_path / "a")
    assert torch.equal(torch.get_rng_state(), later)


def job(schedule, epochs=0):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = SCHEDULES[schedule](optimizer)
    settings(optimizer, scheduler, epochs)
    return model, optimizer, scheduler


def settings(optimizer, scheduler, epochs):
    seen = []
    for _ in range(epochs):
        seen.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"], scheduler.get_last_lr()))
        optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("kept", [(), ("optimizer",), ("optimizer", "scheduler")])
@pytest.mark.parametrize("used_for", [0, 9])
@pytest.mark.filterwarnings("ignore:.*The file has no")
def test_the_rates_go_on_as_in_an_unbroken_run(tmp_path, schedule, kept, used_for):
    model, optimizer, scheduler = job(schedule, 5)
    parts = {"optimizer": optimizer, "scheduler": scheduler}
    save_checkpoint(model, tmp_path / "a", epoch=5, **{name: parts[name] for name in kept})
    fresh, fresh_optimizer, fresh_scheduler = job(schedule, used_for)
    result = load_checkpoint(fresh, tmp_path / "a", optimizer=fresh_optimizer, scheduler=fresh_scheduler)
    assert settings(fresh_optimizer, fresh_scheduler, 6) == settings(optimizer, scheduler, 6)
    assert ("scheduler-replayed" in notes(result)) == ("scheduler" not in kept)
    assert ("no-optimizer-state" in notes(result)) == ("optimizer" not in kept)


def test_a_scheduler_alone_sets_the_optimizers_rate(tmp_path):
    model, _, scheduler = job("multi-step", 5)
    save_checkpoint(model, tmp_path / "a", scheduler=scheduler)
    model, optimizer, scheduler = job("multi-step")
    load_checkpoint(model, tmp_path / "a", scheduler=scheduler)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1e-4)


def test_another_kind_of_scheduler_is_replayed_not_mixed(tmp_path):
    model, optimizer, scheduler = job("cosine", 5)
    save_checkpoint(model, tmp_path / "a", optimizer=optimizer, scheduler=scheduler)
    model, optimizer, scheduler = job("multi-step")
    with pytest.warns(UserWarning, match="another kind of scheduler than MultiStepLR.*epoch 5.*is 0.0001.*saved at"):
        load_checkpoint(model, tmp_path / "a", optimizer=optimizer, scheduler=scheduler)
    assert not hasattr(scheduler, "T_max")


def test_a_plateau_scheduler_keeps_the_saved_rate(saved):
    model = net()
    path = saved({"model": model.state_dict(), "optimizer": trained(model, lr=0.007).state_dict(), "epoch": 4})
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = schedules.ReduceLROnPlateau(optimizer)
    with pytest.warns(UserWarning, match="depend on a metric"):
        load_checkpoint(model, path, optimizer=optimizer, scheduler=scheduler)
    assert scheduler.get_last_lr() == [0.007]


def test_what_the_file_lacks_is_said(saved):
    run = Run(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = load_checkpoint(run.model, saved(net().state_dict()), restore_rng=True, **run.parts)
    assert set(notes(result)) == {"no-optimizer-state", "no-scheduler-state", "no-scaler-state", "no-random-state"}
    assert [warning.filename for warning in caught] == [__file__] * 4
    assert (result.restored, result.epoch, result.extra) == ((), None, {})


@pytest.mark.parametrize("own_format", [True, False])
@pytest.mark.parametrize("added_layer", [True, False])
def test_state_that_no_longer_fits_a_layer_is_dropped_and_the_rest_kept(saved, own_format, added_layer):
    source = net()
    old = trained(source)
    path = saved({"model": source.state_dict(), "optimizer": old.state_dict()})
    if own_format:
        save_checkpoint(source, path, optimizer=old)
    fresh = named(**({"first": nn.Linear(4, 4)} if added_layer else {}), **dict(net(5).named_children()))
    optimizer = torch.optim.Adam(fresh.parameters())
    with pytest.warns(UserWarning, match="does not fit " + "first.weight, first.bias, " * added_layer + "head.weight"):
        load_checkpoint(fresh, path, optimizer=optimizer, strict=False)
    assert same(optimizer.state[fresh.norm.bias], old.state[source.norm.bias])
    assert len(optimizer.state) == 4
    fresh(torch.randn(3, 4)).sum().backward()
    optimizer.step()


def test_state_follows_the_name_when_the_order_changed(tmp_path):
    source, fresh = net(), net()
    save_checkpoint(source, tmp_path / "a", optimizer=(old := trained(source)))
    optimizer = torch.optim.Adam(list(fresh.parameters())[::-1], foreach=True)
    load_checkpoint(fresh, tmp_path / "a", optimizer=optimizer)
    assert all(
        same(optimizer.state[a], old.state[b]) for a, b in zip(fresh.parameters(), source.parameters(), strict=True)
    )
    assert optimizer.param_groups[0]["foreach"]


@pytest.mark.parametrize(
    "name", ["Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]
)
def test_each_optimizer_takes_the_same_next_step(tmp_path, name):
    source, fresh = net().eval(), net().eval()
    save_checkpoint(source, tmp_path / "a", optimizer=(old := trained(source, getattr(torch.optim, name))))
    load_checkpoint(fresh, tmp_path / "a", optimizer=(new := getattr(torch.optim, name)(fresh.parameters())))
    for model, optimizer in ((source, old), (fresh, new)):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    assert same(fresh, source)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda m: torch.optim.SGD(m.parameters()), "another kind of optimizer than SGD"),
        (lambda m: torch.optim.Adamax(m.parameters()), "its state has no exp_inf"),
        (lambda m: torch.optim.Adam([{"params": [p]} for p in m.parameters()]), "1 parameter groups"),
    ],
)
def test_another_optimizers_state_is_refused(tmp_path, make, reason):
    source, fresh = net(), net()
    save_checkpoint(source, tmp_path / "a", optimizer=trained(source))
    before, optimizer = snapshot(fresh), make(fresh)
    with pytest.raises(FxsizeError, match=reason):
        load_checkpoint(fresh, tmp_path / "a", optimizer=optimizer)
    assert same(fresh, before)
    with pytest.warns(UserWarning, match=reason):
        assert not load_checkpoint(fresh, tmp_path / "a", optimizer=optimizer, strict=False).restored
    assert same(fresh, source)


def test_a_late_failure_undoes_everything(tmp_path):
    broken = Run(0).train(2)
    save_checkpoint(broken.model, tmp_path / "a", **broken.parts)
    content = torch.load(tmp_path / "a")
    content["rng"]["python"] = (99, *content["rng"]["python"][1:])
    torch.save(content, tmp_path / "a")
    untouched = Run(1).train(2)
    run = Run(1).train(1)
    with pytest.raises(FxsizeError, match="Cannot restore the random state.*Nothing was changed"):
        load_checkpoint(run.model, tmp_path / "a", restore_rng=True, **run.parts)
    assert same(run.train(1).model, untouched.model)


def test_a_timm_scheduler_is_restored_or_replayed(tmp_path):
    cosine = pytest.importorskip("timm.scheduler").CosineLRScheduler
    model = net()
    scheduler = cosine(optimizer := torch.optim.SGD(model.parameters(), lr=0.1), t_initial=10)
    scheduler.step(4)
    for parts in ({"optimizer": optimizer, "scheduler": scheduler}, {}):
        save_checkpoint(model, tmp_path / "a", epoch=4, **parts)
        fresh = cosine(torch.optim.SGD(model.parameters(), lr=0.1), t_initial=10)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            load_checkpoint(model, tmp_path / "a", optimizer=fresh.optimizer, scheduler=fresh)
        assert fresh.optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 0.1
