import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fxsize import FxsizeError, inspect_checkpoint, load_checkpoint, save_checkpoint
from fxsize.checkpoints import stored
from fxsize.checkpoints.source import Storage
from tests.checkpoints.nets import named, net, notes, same, snapshot, tied, trained


def compiled(model):
    return torch.compile(model, backend="eager")


def inner(wrap):
    def apply(model):
        model.head = wrap(model.head)
        return model

    return apply


WRAPS = {
    "plain": lambda model: model,
    "parallel": nn.DataParallel,
    "compiled": compiled,
    "both": lambda model: compiled(nn.DataParallel(compiled(model))),
    "inner": lambda model: nn.DataParallel(inner(compiled)(model)),
    "recomputed": inner(checkpoint_wrapper),
}


def awkward():
    """Real children called `module`, at two levels, and the same shapes everywhere."""
    model = named(module=named(module=nn.Linear(2, 2), head=nn.Linear(2, 2)), head=nn.Linear(2, 2))
    model.module_list = nn.ModuleList([nn.Linear(2, 2)])
    return model


@pytest.mark.parametrize("make", [net, awkward])
@pytest.mark.parametrize("into", WRAPS)
@pytest.mark.parametrize("out_of", WRAPS)
def test_prefixes_are_matched_against_the_model(saved, out_of, into, make):
    source, fresh = make(), make()
    load_checkpoint(WRAPS[into](fresh), saved(WRAPS[out_of](source).state_dict()))
    assert same(fresh, source)


@pytest.mark.parametrize("make", [net, awkward, lambda: named(module=net(), head=net())])
@pytest.mark.parametrize("wrap", WRAPS)
def test_saving_drops_wrappers_and_nothing_else(tmp_path, wrap, make):
    save_checkpoint(WRAPS[wrap](make()), tmp_path / "a")
    weights, plain = torch.load(tmp_path / "a", weights_only=True)["model"], make().state_dict()
    assert list(weights) == list(plain)
    assert weights._metadata == plain._metadata


def test_a_real_child_called_module_is_not_filled_from_its_parent(saved):
    result = load_checkpoint(awkward(), saved(named(head=nn.Linear(2, 2)).state_dict()), strict=False)
    assert result.loaded == ["head.weight", "head.bias"]


def test_an_averaged_model_loads_into_a_plain_one(saved):
    source, fresh = net(), net()
    result = load_checkpoint(fresh, saved(torch.optim.swa_utils.AveragedModel(source).state_dict()), strict=False)
    assert result.unexpected == ["n_averaged"]
    assert same(fresh, source)


@pytest.fixture
def changed(saved):
    source = named(body=nn.Linear(4, 8), old=nn.Linear(1, 2, bias=False), head=nn.Linear(8, 3))
    fresh = named(body=nn.Linear(4, 8), new=nn.Linear(5, 6, bias=False), head=nn.Linear(8, 7))
    return source, fresh, saved(nn.DataParallel(source).state_dict())


def test_a_lenient_load_reports_each_fault_and_keeps_the_models_values(changed):
    source, fresh, path = changed
    before = snapshot(fresh)
    for result in (inspect_checkpoint(path, fresh), load_checkpoint(fresh, path, strict=False)):
        assert (result.missing, result.unexpected) == (["new.weight"], ["module.old.weight"])
        assert result.mismatched == {"head.weight": ((3, 8), (7, 8)), "head.bias": ((3,), (7,))}
    assert same(fresh, {**before, "body.weight": source.body.weight, "body.bias": source.body.bias})


def test_a_strict_load_lists_every_fault_and_changes_nothing(changed):
    _, fresh, path = changed
    before = snapshot(fresh)
    with pytest.raises(FxsizeError) as error:
        load_checkpoint(fresh, path)
    assert str(error.value).splitlines() == [
        f"{path} does not fit Sequential. Nothing was changed.",
        "Missing from the file (1 entry):",
        "  new.weight",
        "Unexpected in the file (1 entry):",
        "  module.old.weight",
        "Mismatched shapes (2 entries):",
        "  head.weight: [3, 8] in the file, [7, 8] in the model",
        "  head.bias: [3] in the file, [7] in the model",
        "To load what does fit, pass strict=False.",
    ]
    assert same(fresh, before)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("model", [named(other=nn.Linear(9, 9)), named(head=nn.Linear(9, 9)), nn.ReLU()])
def test_nothing_matching_is_an_error_in_both_modes(saved, model, strict):
    with pytest.raises(FxsizeError, match="Nothing in .* matches"):
        load_checkpoint(model, saved(net().state_dict()), strict=strict)


def test_a_batch_counter_alone_is_no_match(saved):
    with pytest.raises(FxsizeError, match="Nothing in .* matches"):
        load_checkpoint(named(norm=nn.BatchNorm1d(5)), saved(net().state_dict()), strict=False)


def test_notes_are_not_headed_as_assumptions(saved):
    path = saved(nn.DataParallel(net()).state_dict())
    for result in (inspect_checkpoint(path), load_checkpoint(net(), path)):
        assert "\nNotes\n=====\n" in repr(result)


def test_a_file_for_one_child_says_so(saved):
    with pytest.raises(FxsizeError, match=r"get_submodule\('backbone'\)"):
        load_checkpoint(named(backbone=net()), saved(net().state_dict()))


def test_renames_are_suggested_and_can_be_applied(tmp_path):
    def make(blocks, query, key, head):
        layers = [named(**{query: nn.Linear(2, 2), key: nn.Linear(2, 2)}) for _ in range(12)]
        return named(**{blocks: nn.Sequential(*layers), head: nn.Linear(2, 5)})

    source, fresh = make("layers", "query", "key", "fc"), make("blocks", "query_proj", "key_proj", "classifier")
    save_file(source.state_dict(), tmp_path / "a")
    renames = inspect_checkpoint(tmp_path / "a", fresh).renames
    assert renames == dict(zip(source.state_dict(), fresh.state_dict(), strict=True))
    load_checkpoint(fresh, tmp_path / "a", rename=renames)
    assert same(fresh, source)
    with pytest.raises(FxsizeError, match="Unknown entry of the file 'fc.wieght'. Did you mean 'fc.weight'"):
        load_checkpoint(fresh, tmp_path / "a", rename={"fc.wieght": "classifier.weight"})


def test_no_rename_is_guessed_between_equals(saved):
    path = saved(named(a=nn.Linear(2, 2), b=nn.Linear(2, 2)).state_dict())
    assert inspect_checkpoint(path, named(x=nn.Linear(2, 2), y=nn.Linear(2, 2))).renames == {}


def test_batch_norm_from_before_its_counter_loads_strictly_as_in_torch(saved):
    source, fresh = net(), net()
    old = {f"module.{name}": tensor for name, tensor in source.state_dict().items() if "num_batches" not in name}
    assert not load_checkpoint(fresh, saved(old, legacy=True)).missing
    assert same(fresh, source)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_modules_own_hook_renames_older_entries(saved):
    source = named(fc=nn.utils.weight_norm(nn.Linear(4, 3)))
    path = saved(source.state_dict())
    fresh = named(fc=nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)))
    load_checkpoint(fresh, path)
    assert torch.allclose(fresh.fc.weight, source.fc.weight)
    wider = named(fc=nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)))
    result = load_checkpoint(wider, path, strict=False)
    assert result.mismatched == {"fc.parametrizations.weight.original1": ((3, 4), (3, 5))}


class Counting(nn.Linear):
    seen = 0

    def get_extra_state(self):
        return {"seen": self.seen, "table": torch.ones(2)}

    def set_extra_state(self, state):
        if state["seen"] < 0:
            raise ValueError("negative")
        self.seen = state["seen"]


def test_extra_state_and_a_failure_in_it(tmp_path):
    source, fresh = (named(fc=nn.Linear(4, 2), norm=nn.BatchNorm1d(2), last=Counting(2, 2)) for _ in range(2))
    source.last.seen = -1
    save_checkpoint(source, tmp_path / "a", optimizer=trained(source, lr=0.5))
    before = [parameter.clone() for parameter in fresh.parameters()]
    optimizer = torch.optim.Adam(fresh.parameters(), lr=0.1)
    with pytest.raises(FxsizeError, match=r"last \(Counting\) refused the file: ValueError: negative"):
        load_checkpoint(fresh, tmp_path / "a", optimizer=optimizer)
    assert all(map(torch.equal, fresh.parameters(), before))
    assert (optimizer.param_groups[0]["lr"], len(optimizer.state)) == (0.1, 0)
    source.last.seen = 5
    torch.save(source.state_dict(), tmp_path / "a")
    load_checkpoint(fresh, tmp_path / "a")
    assert fresh.last.seen == 5


def test_lazy_modules_take_their_shapes_from_the_file_and_not_from_an_inspection(saved):
    source, fresh = named(fc=nn.Linear(4, 3), other=nn.Linear(1, 1)), named(fc=nn.LazyLinear(3))
    path = saved({**source.state_dict(), "fc.stray": torch.ones(1)})
    assert not inspect_checkpoint(path, fresh).mismatched
    assert fresh.fc.has_uninitialized_params()
    load_checkpoint(fresh, path, strict=False)
    assert same(fresh.fc, source.fc)


@pytest.mark.filterwarnings("ignore")
def test_quantised_and_scripted_models(saved, tmp_path):
    source, fresh = (torch.ao.quantization.quantize_dynamic(net().eval()) for _ in range(2))
    load_checkpoint(fresh, saved(source.state_dict()))
    inputs = torch.randn(2, 4)
    assert torch.equal(fresh(inputs), source(inputs))
    save_checkpoint(source, tmp_path / "a")
    assert not inspect_checkpoint(tmp_path / "a", fresh).missing
    source, fresh = net(), torch.jit.script(net(5))
    assert len(load_checkpoint(fresh, saved(source.state_dict()), strict=False).mismatched) == 2
    assert torch.equal(fresh.body.weight, source.body.weight)


def test_a_model_on_meta_gets_real_tensors_and_keeps_its_ties_and_optimizer(tmp_path):
    source = named(net=net(), tied=tied())
    trained(source.net)
    save_checkpoint(source, tmp_path / "a", optimizer=trained(source.net))
    with torch.device("meta"):
        fresh = named(net=net(), tied=tied())
        fresh.register_buffer("table", torch.ones(3), persistent=False)
    fresh.net.body.requires_grad_(False)
    optimizer = torch.optim.Adam(fresh.net.parameters())
    with pytest.warns(UserWarning, match="Still on meta.*: table"):
        load_checkpoint(fresh, tmp_path / "a", optimizer=optimizer)
    assert same(fresh, source)
    assert fresh.tied.out.weight is fresh.tied.embed.weight
    assert not fresh.net.body.weight.requires_grad
    assert optimizer.state[fresh.net.head.weight]["exp_avg"].abs().sum() > 0


def test_map_location_moves_the_model(saved):
    path, model = saved(net().state_dict()), net()
    assert "cpu to meta" in notes(load_checkpoint(model, path, map_location="meta"))["model-moved"]
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    load_checkpoint(model, path, map_location=torch.device("cpu"))
    assert same(model, torch.load(path))
    with pytest.raises(FxsizeError, match="map_location='cuda:99' is not a device here"):
        load_checkpoint(model, path, map_location="cuda:99")


def test_a_file_without_values_is_not_loaded(saved):
    with pytest.raises(FxsizeError, match="body.weight: it was saved from the meta device"):
        load_checkpoint(net(), saved(net().to("meta").state_dict()))


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.t().contiguous().t(), lambda t: t.repeat(1, 2)[:, ::2]])
def test_large_tensors_arrive_in_slabs_with_the_models_dtype(saved, monkeypatch, view):
    monkeypatch.setattr(stored, "_CHUNK_BYTES", 256)
    sizes, read = [], Storage.read
    monkeypatch.setattr(Storage, "read", lambda *arguments: sizes.append(arguments[2]) or read(*arguments))
    weight, model = torch.randn(37, 23), nn.Linear(23, 37, bias=False).double()
    result = load_checkpoint(model, saved({"weight": view(weight)}))
    assert torch.equal(model.weight, view(weight).double())
    assert max(sizes) <= 256
    assert "float32 to float64" in notes(result)["cast"]


def test_nothing_loaded_depends_on_the_file_afterwards(tmp_path):
    source, fresh = net(), net()
    save_checkpoint(source, tmp_path / "a", optimizer=(before := trained(source)))
    load_checkpoint(fresh, tmp_path / "a", optimizer=(after := torch.optim.Adam(fresh.parameters())))
    (tmp_path / "a").write_bytes(b"")
    assert same(fresh, source)
    assert same(after.state[fresh.head.bias], before.state[source.head.bias])


def test_a_layer_that_the_file_lacks_is_missing_whole(saved):
    path = saved(named(body=nn.Linear(4, 8), head=nn.Linear(8, 3), old=nn.Linear(2, 2)).state_dict())
    report = inspect_checkpoint(path, net())
    assert report.missing == [f"norm.{name}" for name in nn.BatchNorm1d(8).state_dict()]
    assert "includes 6 values" in notes(report)["unexpected-counted"]


def test_a_refused_load_does_not_reach_a_modules_extra_state(saved):
    class Logging(Counting):
        def set_extra_state(self, state):
            self.log["nested"].append(state)

    model = Logging(2, 2)
    model.log = {"nested": []}
    with pytest.raises(FxsizeError, match="Mismatched"):
        load_checkpoint(model, saved(Counting(3, 2).state_dict()))
    assert model.log == {"nested": []}


def test_autograd_notices_weights_that_were_read_in_place(saved):
    model = nn.Linear(2, 2)
    loss = model(torch.ones(1, 2, requires_grad=True)).sum()
    load_checkpoint(model, saved(nn.Linear(2, 2).state_dict()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_model_made_in_inference_mode(saved):
    with torch.inference_mode():
        source, fresh = net(), net()
    load_checkpoint(fresh, saved(source.state_dict()))
    assert same(fresh, source)
