"""PYTORCH_CUDA_ALLOC_CONF, with the grammar and the limits of torch's c10/core/AllocatorConfig.cpp."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from fxsize.errors import OptionError, unknown_name
from fxsize.units import MIB

# roundup_power2_divisions has one value for each doubling from 1 MiB to 64 GiB.
_INTERVALS = 16

_SIMULATED = (
    "expandable_segments",
    "max_split_size_mb",
    "roundup_power2_divisions",
    "max_non_split_rounding_mb",
    "large_segment_size_mb",
)
# Accepted only with values under which the simulation holds.
_RESTRICTED = ("backend", "garbage_collection_threshold", "per_process_memory_fraction")
# These concern host memory, locking, CUDA graphs or how an error is raised.
_HARMLESS_FLAGS = (
    "graph_capture_record_stream_reuse",
    "pinned_free_catch_all",
    "pinned_use_background_threads",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
    "throw_on_cudamalloc_oom",
)
_HARMLESS_NUMBERS = (
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
)
_KNOWN = (*_SIMULATED, *_RESTRICTED, *_HARMLESS_FLAGS, *_HARMLESS_NUMBERS)

_ENTRY = re.compile(r"([^,:\[\]]+):(\[[^\[\]]*\]|[^,:\[\]]+)(?:,|$)")


@dataclass(frozen=True)
class Settings:
    """The settings that change what the allocator does with device memory."""

    expandable_segments: bool = False
    max_split_bytes: int | None = None
    max_non_split_rounding_bytes: int = 20 * MIB
    large_segment_bytes: int = 20 * MIB
    power2_divisions: tuple[int, ...] = ()  # empty, or one for each interval

    def divisions_for(self, nbytes: int) -> int:
        interval = nbytes.bit_length() - MIB.bit_length()
        return self.power2_divisions[min(max(interval, 0), _INTERVALS - 1)] if self.power2_divisions else 0


def parse_settings(text: str | None) -> Settings:
    """The settings in `text`. Raises OptionError for bad ones and for those that are not simulated."""
    if text is None:
        return Settings()
    if not isinstance(text, str):
        raise OptionError(
            f"allocator must be a PYTORCH_CUDA_ALLOC_CONF string such as 'expandable_segments:True', not {text!r}."
        )
    given = dict(_entries(text))
    for name, value in given.items():
        if name in _HARMLESS_FLAGS:
            _flag(name, value)
        elif name in _HARMLESS_NUMBERS:
            _whole_number(name, value)
        elif name in _RESTRICTED:
            _check_restricted(name, value)

    large_segment = _megabytes(given, "large_segment_size_mb", least=11 * MIB) or Settings.large_segment_bytes
    divisions = given.get("roundup_power2_divisions")
    return Settings(
        expandable_segments=_flag("expandable_segments", given.get("expandable_segments", "False")),
        max_split_bytes=_megabytes(given, "max_split_size_mb", least=large_segment),
        max_non_split_rounding_bytes=_megabytes(given, "max_non_split_rounding_mb", least=large_segment)
        or large_segment,
        large_segment_bytes=large_segment,
        power2_divisions=() if divisions is None else _divisions(divisions),
    )


def _entries(text: str) -> Iterator[tuple[str, str]]:
    rest = "".join(text.split())  # torch drops white space wherever it stands
    while rest:
        entry = _ENTRY.match(rest)
        if entry is None:
            raise OptionError(
                f"Cannot read the allocator settings at {rest!r}. Write name:value pairs between commas, "
                "such as 'expandable_segments:True,max_split_size_mb:512'."
            )
        if entry[1] not in _KNOWN:
            raise unknown_name("allocator setting", entry[1], _KNOWN)
        yield entry[1], entry[2]
        rest = rest[entry.end() :]


def _bad_value(name: str, value: str, expected: str) -> OptionError:
    return OptionError(f"The allocator setting {name} takes {expected}, not {value!r}.")


def _flag(name: str, value: str) -> bool:
    if value not in ("True", "False"):
        raise _bad_value(name, value, "True or False, spelt just so")
    return value == "True"


def _whole_number(name: str, value: str) -> int:
    # torch would read "1GB" as 1, which is never what was meant.
    if not re.fullmatch(r"[0-9]{1,19}", value):
        raise _bad_value(name, value, "a whole number")
    return int(value)


def _megabytes(given: dict[str, str], name: str, least: int) -> int | None:
    if name not in given:
        return None
    nbytes = _whole_number(name, given[name]) * MIB
    if nbytes < least:
        raise _bad_value(name, given[name], f"at least {least // MIB}")
    return nbytes


def _fraction(value: str) -> float:
    try:
        return float(value)
    except ValueError:
        return math.nan


def _check_restricted(name: str, value: str) -> None:
    if name == "backend":
        if value == "cudaMallocAsync":
            raise OptionError(
                "The allocator setting backend:cudaMallocAsync hands memory to the driver's own pool, "
                "which fxsize does not simulate. Leave it out to predict PyTorch's native allocator."
            )
        if value != "native":
            raise _bad_value(name, value, "native or cudaMallocAsync")
    elif name == "garbage_collection_threshold":
        # torch collects only under a memory fraction, which is refused below; alone, this changes nothing.
        if not 0 < _fraction(value) < 1:
            raise _bad_value(name, value, "a number between 0 and 1")
    elif not 0 <= _fraction(value) <= 1:
        raise _bad_value(name, value, "a number from 0 to 1")
    elif _fraction(value) < 1:
        raise OptionError(
            "The allocator setting per_process_memory_fraction is not simulated. Leave it out, and give the "
            "job's share of the card as the device: Card(name, memory_bytes, capability, context_bytes=0)."
        )


def _power_of_two(value: str, zero_allowed: bool = False) -> int:
    number = _whole_number("roundup_power2_divisions", value)
    if number.bit_count() != 1 and not (zero_allowed and number == 0):
        raise _bad_value("roundup_power2_divisions", value, "powers of two")
    return number


def _divisions(value: str) -> tuple[int, ...]:
    """Either one number, or a list such as [256:1,512:2,>:4] from sizes in MiB to numbers."""
    if not value.startswith("["):
        return (_power_of_two(value),) * _INTERVALS
    divisions = [0] * _INTERVALS
    last: int | None = None
    pairs = value[1:-1].removesuffix(",")
    for pair in pairs.split(",") if pairs else ():
        size, colon, count = pair.partition(":")
        if not colon:
            raise _bad_value("roundup_power2_divisions", value, "a power of two or a list such as [256:1,512:2,>:4]")
        number = _power_of_two(count, zero_allowed=True)
        if size == ">":
            covered = range((last or 0) + 1, _INTERVALS)
        else:
            # The first size also covers all below it. An interval that the list skips stays unrounded.
            interval = min(_power_of_two(size).bit_length() - 1, _INTERVALS - 1)
            covered = range(0 if last is None else interval, interval + 1)
            last = interval
        for index in covered:
            divisions[index] = number
    return tuple(divisions)
