import json
import subprocess
import sys

import pytest

from fxsize.allocator.settings import Settings, parse_settings
from fxsize.errors import OptionError
from fxsize.units import GIB, MIB


@pytest.mark.parametrize("text", [None, "", " \n", "expandable_segments:False", "backend:native"])
def test_defaults(text):
    assert parse_settings(text) == Settings()


def test_white_space_is_dropped_and_the_last_value_wins():
    settings = parse_settings(" max_split_size_mb : 64 ,expandable_segments:True, max_split_size_mb:128,\r\n")
    assert settings == Settings(expandable_segments=True, max_split_bytes=128 * MIB)


def test_large_segment_size_is_the_default_for_non_split_rounding():
    assert parse_settings("large_segment_size_mb:64").max_non_split_rounding_bytes == 64 * MIB
    assert parse_settings("max_non_split_rounding_mb:512").max_non_split_rounding_bytes == 512 * MIB


def test_divisions_by_size():
    settings = parse_settings("roundup_power2_divisions:[64:8,128:4,512:2,>:1],max_split_size_mb:40")
    sizes = [1, MIB, 128 * MIB - 1, 128 * MIB, 256 * MIB, 512 * MIB, GIB, 1000 * GIB]
    assert [settings.divisions_for(size) for size in sizes] == [8, 8, 8, 4, 0, 2, 1, 1]
    assert settings.max_split_bytes == 40 * MIB


def test_settings_that_leave_device_memory_alone_are_accepted():
    text = (
        "pinned_use_cuda_host_register:True,pinned_num_register_threads:8,release_lock_on_cudamalloc:True,"
        "garbage_collection_threshold:0.6,per_process_memory_fraction:1.0"
    )
    assert parse_settings(text) == Settings()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "expandable_segment:True",
            "Unknown allocator setting 'expandable_segment'. Did you mean 'expandable_segments'",
        ),
        ("expandable_segments:true", "expandable_segments takes True or False, spelt just so, not 'true'"),
        ("max_split_size_mb=128", "Cannot read the allocator settings at 'max_split_size_mb=128'. Write name:value"),
        ("max_split_size_mb:19", "max_split_size_mb takes at least 20, not '19'"),
        ("max_split_size_mb:1GB", "takes a whole number, not '1GB'"),
        ("max_split_size_mb:-1", "takes a whole number"),
        ("roundup_power2_divisions:3", "takes powers of two, not '3'"),
        ("roundup_power2_divisions:[256]", r"a list such as \[256:1"),
        ("garbage_collection_threshold:nan", "a number between 0 and 1"),
        ("backend:cudaMallocAsync", "does not simulate"),
        ("per_process_memory_fraction:0.5", "per_process_memory_fraction is not simulated.*Card"),
        ({"expandable_segments": True}, "allocator must be a PYTORCH_CUDA_ALLOC_CONF string"),
    ],
)
def test_bad_settings_are_refused_by_name(text, message):
    with pytest.raises(OptionError, match=message):
        parse_settings(text)


GRAMMAR = [
    ",",
    "expandable_segments",
    "expandable_segments:",
    "expandable_segments:True,",
    "expandable_segments:True,,",
    "expandable_segments:1",
    "expandable _segments : True",
    "max_split_size_mb:19",
    "max_split_size_mb:20",
    "max_split_size_mb:128;expandable_segments:True",
    "max_non_split_rounding_mb:19",
    "max_non_split_rounding_mb:20",
    "roundup_power2_divisions:1",
    "roundup_power2_divisions:3",
    "roundup_power2_divisions:[]",
    "roundup_power2_divisions:[256:1,>:0]",
    "roundup_power2_divisions:[256:1,]",
    "roundup_power2_divisions:[,256:1]",
    "roundup_power2_divisions:[3:1]",
    "roundup_power2_divisions:[256:3]",
    "roundup_power2_divisions:[256:1",
    "garbage_collection_threshold:0.5",
    "garbage_collection_threshold:1",
]

# torch's settings are global, so it is asked in a process of its own.
ASK_TORCH = """
import json, sys, torch
def accepts(text):
    try:
        torch._C._accelerator_setAllocatorSettings(text)
    except Exception:
        return False
    return True
print(json.dumps({text: accepts(text) for text in sys.argv[1:]}))
"""


def accepts(text):
    try:
        parse_settings(text)
    except OptionError:
        return False
    return True


def test_the_grammar_is_that_of_torchs_own_parser():
    torch = pytest.importorskip("torch")
    if torch.version.cuda is None:
        pytest.skip("only a CUDA build of torch checks the names of settings")
    answer = subprocess.run([sys.executable, "-c", ASK_TORCH, *GRAMMAR], capture_output=True, text=True, check=True)
    assert {text: accepts(text) for text in GRAMMAR} == json.loads(answer.stdout)
