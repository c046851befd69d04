"""The benchmark has to notice a recording that the allocator does not reproduce."""

import gzip
import json

import pytest

from benchmarks.allocator_traces import main
from fxsize.units import MIB

OLD, NEW = 900 * MIB, 100 * MIB


def recording():
    return {
        "name": "tiny",
        "allocator_settings": None,
        "peak_reserved": 50 * MIB,
        "initial_segments": [
            {"addr": OLD, "size": 20 * MIB, "stream": 0, "pool": "large", "blocks": [[OLD + 4 * MIB, 2 * MIB, 2 * MIB]]}
        ],
        "events": [
            ["alloc", OLD, 3 * MIB, 0],
            ["segment_alloc", NEW, 30 * MIB, 0],
            ["alloc", NEW, 30 * MIB, 0],
            ["free_completed", OLD, 3 * MIB, 0],
            ["free_completed", OLD + 4 * MIB, 2 * MIB, 0],
            ["segment_free", OLD, 20 * MIB, 0],
        ],
        "final_segments": [{"size": 30 * MIB, "blocks": [[NEW, 30 * MIB, 30 * MIB]]}],
    }


def run(folder, data):
    (folder / "tiny.json.gz").write_bytes(gzip.compress(json.dumps(data).encode()))
    return main([str(folder)])


def test_a_faithful_recording_passes(tmp_path):
    assert run(tmp_path, recording()) == 0


@pytest.mark.parametrize(("event", "reported"), [(1, "event 2"), (5, "event 5")])
def test_a_different_segment_fails(tmp_path, capsys, event, reported):
    data = recording()
    data["events"][event][2] += 2 * MIB
    assert run(tmp_path, data) == 1
    assert reported in capsys.readouterr().out


def test_a_different_address_fails(tmp_path, capsys):
    data = recording()
    data["events"][0][1] = data["events"][3][1] = OLD + 6 * MIB
    assert run(tmp_path, data) == 1
    assert "event 0" in capsys.readouterr().out
