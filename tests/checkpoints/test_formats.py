import argparse
import json
import os
import pathlib
import pickle
import sys
import types
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from fxsize import CheckpointReport, FxsizeError, inspect_checkpoint, load_checkpoint
from fxsize.checkpoints.source import Storage
from fxsize.results.schema import from_dict
from tests.checkpoints.nets import count, named, net, notes, rezip, same, tied, trained


def loads_as(path, source, **options):
    fresh = net()
    result = load_checkpoint(fresh, path, **options)
    assert same(fresh, source)
    return result


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("key", ["", "state_dict", "model_state_dict", "model", "net", "anything at all"])
def test_weights_are_found_under_any_key(saved, key, protocol, legacy):
    model = net()
    optimizer = trained(model)
    content = {"loss": torch.tensor(0.5), "opt": optimizer.state_dict(), key: model.state_dict(), "epoch": 7}
    path = saved(content if key else model.state_dict(), legacy=legacy, pickle_protocol=protocol)
    report = inspect_checkpoint(path)
    assert (report.key, report.format) == (key, "torch-legacy" if legacy else "torch")
    assert report.total_params == count(model.state_dict().values())
    assert report.weight_bytes == sum(tensor.nbytes for tensor in model.state_dict().values())
    if key:
        assert report.optimizer_bytes == sum(t.nbytes for state in optimizer.state.values() for t in state.values())
        assert (report.epoch, report.other_bytes, list(report.weight_sets)) == (7, 4, [key])
    loads_as(path, model)


def test_buffers_are_counted_and_said_to_be_unless_the_model_is_given(saved):
    model = net()
    path = saved(model.state_dict())
    assert "17 of the values are buffers" in notes(inspect_checkpoint(path))["buffers-counted"]
    report = inspect_checkpoint(path, net().to("meta"))
    assert report.total_params == count(model.parameters())
    assert not report.notes
    assert {path: tally.params for path, tally in report.by_module.items()} == {"body": 40, "norm": 16, "head": 27}
    assert {name: tally.bytes for name, tally in report.by_dtype.items()} == {"float32": 396, "int64": 8}


@pytest.mark.parametrize("legacy", [False, True])
def test_shared_storages_count_once(saved, legacy):
    report = inspect_checkpoint(saved(tied().state_dict(), legacy=legacy))
    assert (report.total_params, report.weight_bytes, report.load_bytes) == (40, 160, 160)
    flat = torch.zeros(100)
    report = inspect_checkpoint(saved({"a.weight": flat[:30], "b.weight": flat[30:50]}, legacy=legacy))
    assert (report.total_params, report.weight_bytes) == (50, 400)
    assert "200 B" in notes(report)["views"]


def test_inspection_reads_no_tensor_data(saved, monkeypatch):
    path = saved({"model": net().state_dict(), "epoch": torch.tensor(3)})
    monkeypatch.setattr(Storage, "read", None)
    assert inspect_checkpoint(path, net()).epoch == "<int64 tensor []>"
    monkeypatch.undo()
    assert load_checkpoint(net(), path).epoch == 3


def test_several_sets_of_weights(saved):
    model, average = net(), net()
    path = saved({"model_ema": average.state_dict(), "model": model.state_dict()})
    assert "Took 'model'" in notes(loads_as(path, model))["several-weights"]
    assert "'model_ema'" in notes(inspect_checkpoint(path))["several-weights"]
    assert not loads_as(path, average, key="model_ema").notes
    with pytest.raises(FxsizeError, match="Unknown key 'emma'.*Choose from: model_ema, model"):
        inspect_checkpoint(path, key="emma")


def test_the_model_picks_its_own_half_of_a_gan(saved):
    generator, critic = net(64), net()
    optimizers = [trained(generator), trained(critic, lr=0.5)]
    content = {"G": generator.state_dict(), "D": critic.state_dict(), "opts": [o.state_dict() for o in optimizers]}
    fresh = net()
    optimizer = torch.optim.Adam(fresh.parameters())
    result = load_checkpoint(fresh, saved(content), optimizer=optimizer)
    assert (result.key, optimizer.param_groups[0]["lr"]) == ("D", 0.5)
    assert "Took 'opts.1'" in notes(result)["several-optimizers"]


def test_sets_side_by_side_fill_a_model_with_those_children(saved):
    source, fresh = (named(encoder=net(), decoder=net(5)) for _ in range(2))
    load_checkpoint(fresh, saved({"nets": {name: part.state_dict() for name, part in source.named_children()}}))
    assert same(fresh, source)


def test_lightning_layout(saved):
    module = named(model=net())
    optimizer = trained(module, torch.optim.SGD, lr=0.1, momentum=0.9)
    content = {
        "epoch": 2,
        "global_step": 30,
        "pytorch-lightning_version": "2.5.0",
        "state_dict": module.state_dict(),
        "callbacks": {"ModelCheckpoint{'monitor': 'loss'}": {"best_k_models": {"a/b.ckpt": torch.tensor(0.3)}}},
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [torch.optim.lr_scheduler.StepLR(optimizer, 3).state_dict()],
        "hyper_parameters": {"lr": 0.1},
    }
    path = saved(content, "last.ckpt")
    report = inspect_checkpoint(path)
    assert (list(report.weight_sets), report.epoch, report.metadata["hyper_parameters.lr"]) == (["state_dict"], 2, 0.1)
    assert report.training_state == {"optimizer": ("optimizer_states.0",), "scheduler": ("lr_schedulers.0",)}
    assert loads_as(path, module, key="state_dict.model").extra["global_step"] == 30
    assert load_checkpoint(named(model=net()), path).key == "state_dict"

    fresh = net()
    resumed = torch.optim.SGD(fresh.parameters())
    assert load_checkpoint(fresh, path, optimizer=resumed).key == "state_dict.model"
    assert same(fresh, module)
    assert same(resumed.state[fresh.head.bias], optimizer.state[module.model.head.bias])


def test_a_prefix_of_any_name_is_dropped_only_in_a_lightning_file(saved):
    module = named(ema=net(), student=net(), critic=nn.Linear(2, 2))
    path = saved({"state_dict": module.state_dict(), "pytorch-lightning_version": "2.5.0"})
    assert notes(loads_as(path, module.student))["lightning-child"].endswith("'state_dict.ema', 'state_dict.critic'.")
    assert list(inspect_checkpoint(path, net(7)).mismatched) == ["head.weight", "head.bias"]
    with pytest.raises(FxsizeError, match="Nothing in .* matches"):
        load_checkpoint(nn.GRU(2, 2), path, strict=False)
    with pytest.raises(FxsizeError, match="pass key='state_dict.model'"):
        load_checkpoint(net(), saved({"state_dict": named(model=net()).state_dict()}))


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
def test_a_whole_model_whose_class_is_gone(saved, monkeypatch, legacy):
    home = types.ModuleType("gone")
    home.Net = type("Net", (nn.Sequential,), {"__module__": "gone"})
    monkeypatch.setitem(sys.modules, "gone", home)
    model = home.Net(OrderedDict(net().named_children()))
    model.register_buffer("cache", torch.ones(9), persistent=False)
    path = saved(nn.DataParallel(model), legacy=legacy)
    monkeypatch.undo()
    report = inspect_checkpoint(path)
    assert report.total_params == count(model.parameters())
    assert "gone.Net" in notes(report)["placeholders"]
    loads_as(path, model)


def test_a_pickled_graph_module(saved):
    model = net()
    loads_as(saved(torch.fx.symbolic_trace(model)), model)


class Bomb:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("legacy", [False, True])
def test_nothing_is_executed_or_imported(saved, tmp_path, monkeypatch, legacy):
    marker, model = tmp_path / "ran", net()
    (tmp_path / "trap.py").write_text(f"open({str(marker)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    home = types.ModuleType("trap")
    home.Trap = type("Trap", (), {"__module__": "trap"})
    monkeypatch.setitem(sys.modules, "trap", home)
    calls = [
        Bomb(os.mkdir, (str(marker),)),
        Bomb(eval, (f"open({str(marker)!r}, 'w')",)),
        Bomb(torch.storage._load_from_bytes, (pickle.dumps(Bomb(os.mkdir, (str(marker),))),)),
        Bomb(torch._tensor._rebuild_from_type_v2, (os.mkdir, torch.Tensor, (str(marker),), {})),
        home.Trap(),
    ]
    path = saved({"model": model.state_dict(), "calls": calls}, legacy=legacy)
    del sys.modules["trap"]
    inspect_checkpoint(path)
    assert repr(loads_as(path, model).extra["calls"][1]) == "<builtins.eval>"
    assert not marker.exists()


def test_objects_become_placeholders_and_their_tensors_are_found(saved):
    model = net()
    args = argparse.Namespace(lr=np.float64(0.1), out=pathlib.PurePosixPath("/a/b"), mean=np.arange(6.0).reshape(2, 3))
    path = saved({"args": args, "state": argparse.Namespace(weights=model.state_dict()), "best": np.float32(0.5)})
    assert inspect_checkpoint(path).metadata == {
        "args.lr": 0.1,
        "args.out": os.path.join("/", "a", "b"),
        "args.mean": "<numpy.ndarray>",
        "best": 0.5,
    }
    extra = loads_as(path, model).extra
    assert extra["args"].lr == 0.1
    assert np.array_equal(extra["args"].mean, args.mean)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_file_from_a_gpu_opens_without_one(saved, monkeypatch, legacy):
    model = net()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    path = saved(model.state_dict(), legacy=legacy)
    assert inspect_checkpoint(path).devices == ("cuda:3",)
    loads_as(path, model)


@pytest.mark.parametrize("name", ["a.safetensors", "a.PT", "a.json", "no suffix"])
def test_the_content_decides_the_format(tmp_path, name):
    model = net()
    save_file(model.state_dict(), tmp_path / name, metadata={"epoch": "4"})
    assert inspect_checkpoint(tmp_path / name).format == "safetensors"
    assert loads_as(tmp_path / name, model).epoch == "4"
    with open(tmp_path / name, "wb") as file:
        torch.save(model.state_dict(), file)
    assert inspect_checkpoint(tmp_path / name).format == "torch"


@pytest.mark.parametrize("padding", range(0, 300, 8))
def test_a_safetensors_length_is_not_taken_for_another_format(tmp_path, padding):
    for extra in (0, 3):  # with 3, one length reads as "{"
        header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).ljust(64 + padding + extra)
        (tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header.encode() + b"x")
        assert inspect_checkpoint(tmp_path / "a").total_params == 1


def test_a_tied_weight_that_safetensors_left_out_is_not_missing(tmp_path):
    source, fresh = tied(), tied()
    save_model(source, tmp_path / "a")
    assert "tied" in notes(load_checkpoint(fresh, tmp_path / "a"))
    assert same(fresh, source)


def shard(model, folder, save, suffix):
    homes = {name: f"part-0000{1 + i % 3}-of-00003.{suffix}" for i, name in enumerate(model.state_dict())}
    for file in set(homes.values()):
        save({name: t for name, t in model.state_dict().items() if homes[name] == file}, folder / file)
    (folder / "config.json").write_text("{}")
    (folder / "Weights.INDEX.json").write_text(json.dumps({"metadata": {"total_size": 404}, "weight_map": homes}))
    return folder / "Weights.INDEX.json"


@pytest.mark.parametrize(("save", "suffix"), [(save_file, "safetensors"), (torch.save, "bin")])
def test_shards(tmp_path, save, suffix):
    model = net()
    index = shard(model, tmp_path, save, suffix)
    for path in (tmp_path, index):
        report = inspect_checkpoint(path)
        assert (len(report.files), report.weight_bytes, report.metadata) == (3, 404, {"total_size": 404})
        loads_as(path, model)
    assert "one shard of 3" in notes(inspect_checkpoint(tmp_path / f"part-00001-of-00003.{suffix}"))["one-shard"]
    for number in (1, 3):
        (tmp_path / f"part-0000{number}-of-00003.{suffix}").unlink()
    with pytest.raises(FxsizeError, match="2 are missing: part-00001.*part-00003"):
        inspect_checkpoint(tmp_path)
    index.unlink()
    with pytest.raises(FxsizeError, match="not their index"):
        inspect_checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_windows_rewrote(tmp_path, encoding):
    model = net()
    index = shard(model, tmp_path, save_file, "safetensors")
    index.write_text("\r\n" + index.read_text(), encoding=encoding)
    loads_as(tmp_path, model)


@pytest.mark.parametrize("name", ["../a.bin", "/a.bin", "C:\\a.bin"])
def test_an_index_stays_in_its_folder(tmp_path, name):
    (tmp_path / "index").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(FxsizeError, match="outside its folder"):
        inspect_checkpoint(tmp_path / "index")


def test_a_recompressed_archive(saved):
    model = net()
    loads_as(rezip(saved(model.state_dict()), compression=zipfile.ZIP_DEFLATED), model)


def test_a_big_endian_archive(saved):
    source, fresh = nn.Linear(3, 2), nn.Linear(3, 2)

    def swap(name, data):
        if name.startswith("data/"):
            return np.frombuffer(data, "<f4").astype(">f4").tobytes()
        return b"big" if name == "byteorder" else data

    load_checkpoint(fresh, rezip(saved(source.state_dict()), swap))
    assert same(fresh, source)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_every_kind_of_tensor_reads_as_torch_reads_it(saved, legacy):
    base, with_attribute = torch.randn(4, 6), torch.ones(2)
    with_attribute.label = "x"
    tensors = [base.t(), base[1:, ::2], base[0].expand(3, 6), base[:0], base[2, 2], nn.Parameter(base), with_attribute]
    tensors += [base.to(dtype) for dtype in (torch.bfloat16, torch.half, torch.double, torch.bool, torch.int8)]
    tensors += [torch.randn(3, dtype=torch.cfloat).conj(), base.to_sparse(), base.to_sparse_csr()]
    tensors += [torch.quantize_per_tensor(base, 0.1, 3, torch.qint8)]
    tensors += [torch.quantize_per_channel(base, torch.rand(4), torch.zeros(4).long(), 0, torch.quint8)]
    tensors += [] if legacy else [base.to(torch.float8_e4m3fn), base.abs().to(torch.uint16)]
    path = saved({"model": net().state_dict(), "tensors": tensors}, legacy=legacy)
    for ours, theirs in zip(load_checkpoint(net(), path).extra["tensors"], tensors, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_file_of_an_optimizer_or_of_bare_tensors_is_described(saved):
    report = inspect_checkpoint(path := saved(trained(net()).state_dict()))
    assert (report.key, report.total_params, report.optimizer_bytes) == (None, 0, 2 * 83 * 4 + 6 * 4)
    with pytest.raises(FxsizeError, match="no named weights to load. It holds an optimizer's state"):
        load_checkpoint(net(), path)
    assert "1 bare tensor: <float32 tensor [2, 3]>" in notes(inspect_checkpoint(saved(torch.ones(2, 3))))["no-weights"]


def test_a_report_prints_and_survives_json(saved):
    model = net()
    path = saved({"net": model.state_dict(), "opt": trained(model).state_dict(), "<b>note": "\x1b[2J", "epoch": 3})
    report = inspect_checkpoint(path, net(5))
    assert from_dict(json.loads(json.dumps(report.to_dict()))) == report
    assert isinstance(report, CheckpointReport)
    text = str(report)
    assert "Does not match Sequential: 2 mismatched" in text
    assert "head.weight" in text
    assert "\x1b" not in text
    assert "<b>note" not in report._repr_html_()
    result = load_checkpoint(net(5), path, strict=False)
    assert "Skipped 2 mismatched" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["kind"] == "load_result"


def test_what_lies_beside_the_weights_stays_in_extra(saved):
    model, scaling = net(), {"mean": torch.zeros(3), "std": torch.ones(3)}
    path = saved({"state": {"net": model.state_dict(), "epoch": 6}, "scaling": scaling, "random_crop": [224, 224]})
    result = loads_as(path, model)
    assert (result.epoch, result.notes) == (6, ())
    assert same(result.extra.pop("scaling"), scaling)
    assert result.extra == {"state": {"epoch": 6}, "random_crop": [224, 224]}


def test_parameters_with_unusual_names(saved):
    source, fresh = (nn.ParameterDict({"W": torch.randn(2, 3), "b": torch.randn(3)}) for _ in range(2))
    optimizer = torch.optim.SGD(source.parameters()).state_dict()
    path = saved({"loss": torch.tensor(1.0), "theta": dict(source.state_dict()), "optimizer": optimizer})
    assert inspect_checkpoint(path).total_params == 9
    load_checkpoint(fresh, path)
    assert same(fresh, source)
