import contextlib
import gzip
import io
import json
import os
import pickle
import pickletools
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from fxsize import FxsizeError, inspect_checkpoint, load_checkpoint, save_checkpoint
from tests.checkpoints.nets import net, rezip, same, snapshot, trained

# FXSIZE_FUZZ_RUNS=20000 makes a long run of the fuzz tests.
RUNS = int(os.environ.get("FXSIZE_FUZZ_RUNS", "250"))


def dumps(value, legacy=False):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=not legacy)
    return buffer.getvalue()


def zipped(records, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def archive_of(pickled):
    return zipped({"archive/data.pkl": pickled})


def safetensors_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def doubling(value, levels=60):
    for _ in range(levels):
        value = {"a": value, "b": value}
    return value


ENTRY = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
LEGACY_START = dumps(None, legacy=True)[:15]
FILES = {
    "is empty": b"",
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n",
    "HTML.*error or a login page": b"\n  <!DOCTYPE html><html><title>404</title></html>",
    "text file that starts with 'Entry not found'": b"Entry not found",
    "JSON with the keys 'error'": b'{"error": "Access denied"}',
    "gzip": gzip.compress(b"a"),
    "GGUF": b"GGUF\x03\0\0\0\0\0",
    "zero bytes": bytes(4096),
    "plain pickle": pickle.dumps({"a": 1}),
    "NumPy .npz": zipped({"a.npy": b""}),
    "zip archive that torch.save did not write.*'model.pt'": zipped({"model.pt": b""}),
    "no tensors: it is a dict with the keys lr, epoch": dumps({"lr": 0.1, "epoch": 2}),
    "no tensors: it is None": dumps(None),
    "no tensors: it is a pickled numpy.ndarray": dumps(np.ones(3)),
    "tensors overlap": safetensors_of({"a": ENTRY, "b": ENTRY}, bytes(4)),
    "do not agree with its shape": safetensors_of({"a": {**ENTRY, "shape": [2]}}, bytes(4)),
    "'F5', a dtype": safetensors_of({"a": {**ENTRY, "dtype": "F5"}}, bytes(4)),
    "has 'a' twice": safetensors_of(b'{"a": {}, "a": {}}'),
    "limit of 100,000,000 bytes": (1 << 40).to_bytes(8, "little") + b'{"a"',
    "larger than the limit": LEGACY_START + b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little"),
    "limit of 200 levels": safetensors_of(b'{"a":' + b"[" * 100_000),
    "nested": archive_of(b"\x80\x02)" + b"\x85" * 1_000_000 + b"."),
    "nested deeper": archive_of(b"\x80\x02" + b"]" * 1_000_000 + b"a" * 999_999 + b"."),
    "nested deeper than": archive_of(b"\x80\x02" + b"(" * 1_000_000),
    "key in its header is unreasonably large": archive_of(b"\x80\x02})" + b"2\x86" * 100 + b"Ns."),
    "no tensors: it is an empty dict": archive_of(b"\x80\x02}r\xff\xff\xff\xff."),  # a memo of four billion
    "no tensors: it is a dict with the keys a, b": dumps(doubling({})),
    "limit of 1,000,000 names": dumps(doubling({f"{i}.weight": torch.ones(1) for i in range(500)})),
}


@pytest.mark.parametrize("message", FILES)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, message):
    (tmp_path / "model.pt").write_bytes(FILES[message])
    for call in (inspect_checkpoint, lambda path: load_checkpoint(net(), path, strict=False)):
        with pytest.raises(FxsizeError, match=f"model.pt .*{message}"):
            call(tmp_path / "model.pt")


def test_a_compressed_header_is_refused_by_its_stated_size(tmp_path):
    (tmp_path / "a").write_bytes(zipped({"a/data.pkl": bytes(100_000_001)}, zipfile.ZIP_DEFLATED))
    with pytest.raises(FxsizeError, match="larger than the limit"):
        inspect_checkpoint(tmp_path / "a")


@pytest.mark.parametrize("legacy", [False, True])
def test_too_many_instructions_are_refused_before_most_are_carried_out(tmp_path, legacy):
    records = b"}q\2K\1X\3\0\0\0a.bsa" * 20_000
    fault = b"K\1K\1a"  # appends to a number, which would be another error if it were reached
    header = b"\x80\x02]" + records + fault + b"N" * 5_000_000 + b"."
    (tmp_path / "a").write_bytes(LEGACY_START + header if legacy else archive_of(header))
    with pytest.raises(FxsizeError, match="limit of 5,000,000 instructions"):
        inspect_checkpoint(tmp_path / "a")


@pytest.mark.parametrize("legacy", [False, True])
def test_counting_ahead_takes_neither_text_nor_tensor_data_for_instructions(saved, legacy):
    nones = torch.full((6_000_000,), ord("N"), dtype=torch.uint8)
    history = [*range(60_000), "N" * 6_000_000, *range(60_000)]
    report = inspect_checkpoint(saved({"a.weight": nones, "history": history}, legacy=legacy))
    assert (report.total_params, report.metadata) == (6_000_000, {"history": "<list of 120,001>"})


@pytest.mark.filterwarnings("ignore")
def test_torchscript(tmp_path):
    torch.jit.script(net()).save(str(tmp_path / "a"))
    with pytest.raises(FxsizeError, match=r"TorchScript archive.*torch.jit.load\(path\).state_dict\(\)"):
        inspect_checkpoint(tmp_path / "a")


def test_paths_that_are_not_checkpoints(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist") as error:
        inspect_checkpoint(tmp_path / "a")
    assert isinstance(error.value, FxsizeError)
    with pytest.raises(FxsizeError, match="folder with no checkpoint"):
        inspect_checkpoint(tmp_path)
    for name in "ab":
        (tmp_path / name).write_bytes(dumps(net().state_dict()))
    with pytest.raises(FxsizeError, match="several checkpoints: a, b"):
        inspect_checkpoint(tmp_path)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(FxsizeError, match="not a regular file"):
            inspect_checkpoint(tmp_path / "pipe")


@pytest.mark.parametrize("write", [dumps, lambda value: dumps(value, legacy=True), safetensors.torch.save])
def test_a_file_cut_anywhere_is_called_truncated(tmp_path, write):
    whole = write(net().state_dict())
    for length in [*range(1, 40), *range(40, len(whole), 53), len(whole) - 1]:
        (tmp_path / "a").write_bytes(whole[:length])
        with pytest.raises(FxsizeError, match=r"\ba .*truncated"):
            inspect_checkpoint(tmp_path / "a")


def test_damage_to_the_last_tensor_is_found_before_the_first_is_loaded(saved):
    model = net()
    before = snapshot(model)
    with pytest.raises(FxsizeError, match="storage '8' is missing"):
        load_checkpoint(model, rezip(saved(net().state_dict()), lambda name, data: None if name == "data/8" else data))
    path = saved(net().state_dict())
    with zipfile.ZipFile(path) as archive, open(path, "r+b") as file:
        file.seek(archive.getinfo("file/data/8").header_offset)
        file.write(b"junk")
    with pytest.raises(FxsizeError, match="not where its directory says"):
        load_checkpoint(model, path)
    assert same(model, before)


def mutated_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 0, 4])] = rng.choice([rng.randbytes(1), b"\xff", data[other : other + 9]])
    return bytes(data)


def mutated_pickle(data, rng):
    """Whole instructions change places, which gets much further than changed bytes do."""
    starts = [position for _, _, position in pickletools.genops(data)]
    steps = [data[start:end] for start, end in zip(starts, [*starts[1:], len(data)], strict=True)]
    for _ in range(rng.choice([1, 1, 3])):
        steps[rng.randrange(len(steps))] = rng.choice([rng.choice(steps), *rng.sample(ODD_VALUES, 2)])
    return b"".join(steps)


ODD_VALUES = [b"N", b"]", b"}", b")", b"K\0", b"J\xff\xff\xff\xff", b"\x8a\x08" + b"\x3f" * 8, b"U\0", b"U\x01.", b"2"]
ODD_DATA = [None, -1, 1 << 70, 0.5, float("nan"), "", ".", "a..b", [], [[]], {}, {1: 2}, {"a": None}, (1, 2), True]


def mutated_data(value, rng):
    """One member, at any depth, is replaced, renamed or dropped."""
    if not isinstance(value, dict | list | tuple) or not value or rng.random() < 0.15:
        return rng.choice(ODD_DATA)
    members = dict(value) if isinstance(value, dict) else dict(enumerate(value))
    key, choice = rng.choice(list(members)), rng.random()
    if choice < 0.85:
        members[key] = mutated_data(members[key], rng)
    elif choice < 0.95:
        members[rng.choice([None, 3, "", ".", "module", (1,)])] = members.pop(key)
    else:
        del members[key]
    return members if isinstance(value, dict) else type(value)(members.values())


def parts():
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": torch.amp.GradScaler("cpu")}


@pytest.mark.parametrize(
    "kind", ["zip", "legacy", "pickle", "module", "own", "foreign", "safetensors", "json", "index"]
)
@pytest.mark.filterwarnings("ignore")
def test_fuzzed_files_raise_only_fxsize_errors(tmp_path, kind):
    path, source = tmp_path / "a", parts()
    source["optimizer"] = trained(source["model"])
    save_checkpoint(path=path, epoch=2, extra={"a": [1]}, **source)
    own = torch.load(path)
    foreign = {name: value for name, value in own.items() if name not in ("fxsize_format", "rng")}
    odd = [
        np.float32(1),
        np.ones(2),
        torch.eye(2).to_sparse(),
        torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8),
    ]
    with zipfile.ZipFile(
        io.BytesIO(dumps(source["model"] if kind == "module" else {**foreign, "odd": odd}))
    ) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    tensors = safetensors.torch.save(own["model"])
    end = 8 + int.from_bytes(tensors[:8], "little")
    (tmp_path / "shard").write_bytes(tensors)
    index = {"metadata": {"size": 1}, "weight_map": dict.fromkeys(own["model"], "shard")}

    def with_another_pickle(rng):
        return zipped({**records, "archive/data.pkl": mutated_pickle(records["archive/data.pkl"], rng)})

    make = {
        "zip": lambda rng: mutated_bytes(dumps(foreign), rng),
        "legacy": lambda rng: mutated_bytes(dumps(foreign, legacy=True), rng),
        "pickle": with_another_pickle,
        "module": with_another_pickle,
        "own": lambda rng: dumps(mutated_data(own, rng)),
        "foreign": lambda rng: dumps(mutated_data(foreign, rng)),
        "safetensors": lambda rng: mutated_bytes(tensors, rng),
        "json": lambda rng: safetensors_of(
            json.dumps(mutated_data(json.loads(tensors[8:end]), rng), skipkeys=True).encode(), tensors[end:]
        ),
        "index": lambda rng: json.dumps(mutated_data(index, rng), skipkeys=True).encode(),
    }[kind]
    survivors = 0
    for seed in range(RUNS):
        path.write_bytes(make(random.Random(seed)))
        with contextlib.suppress(FxsizeError):
            report = inspect_checkpoint(path, source["model"] if seed % 2 else None)
            json.dumps(report.to_dict())
            str(report)
            str(load_checkpoint(path=path, strict=False, restore_rng=True, **parts()))
            survivors += 1
    assert 0 < survivors < RUNS
