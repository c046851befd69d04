"""A GPU, as far as memory is concerned."""

import re
from dataclasses import dataclass

from fxsize.errors import OptionError
from fxsize.units import MIB, format_bytes


@dataclass(frozen=True, init=False)
class Card:
    """A GPU to predict for.

    Args:
        name: What results call it.
        memory_bytes: Usable memory, as `torch.cuda.get_device_properties(0).total_memory` reports it.
        capability: CUDA compute capability, as `(8, 6)`, `8.6` or `"8.6"`. It is kept as a tuple.
        context_bytes: What a process takes outside PyTorch's allocator. By default it is estimated.
    """

    name: str
    memory_bytes: int
    capability: tuple[int, int]
    context_bytes: int | None = None

    def __init__(
        self, name: str, memory_bytes: int, capability: tuple[int, int] | float | str, context_bytes: int | None = None
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise OptionError(f"A card's name must be some text, not {name!r}.")
        memory = _whole_bytes("memory_bytes", memory_bytes)
        if memory < MIB:
            raise OptionError(f"memory_bytes is in bytes, and {memory} is less than 1 MiB. Write 24 GiB as 24 * 2**30.")
        context = None if context_bytes is None else _whole_bytes("context_bytes", context_bytes)
        if context is not None and context >= memory:
            raise OptionError(
                f"context_bytes ({format_bytes(context)}) must be less than memory_bytes ({format_bytes(memory)})."
            )
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "memory_bytes", memory)
        object.__setattr__(self, "capability", _capability(capability))
        object.__setattr__(self, "context_bytes", context)


def _whole_bytes(name: str, value: object) -> int:
    if isinstance(value, float) and value.is_integer():  # 24e9
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise OptionError(f"{name} must be a whole number of bytes, such as 24 * 2**30, not {value!r}.")
    return value


def _capability(value: object) -> tuple[int, int]:
    text = ".".join(map(repr, value)) if isinstance(value, tuple | list) else str(value).strip()
    # The major version stops at 29, so that 86 for 8.6 is refused and not taken for a card of the future.
    parts = re.fullmatch(r"([1-9]|[12][0-9])(?:\.([0-9]))?", text)
    if parts is None:
        raise OptionError(
            f"capability must be a CUDA compute capability such as (8, 6), 8.6 or '8.6', not {value!r}. "
            "torch.cuda.get_device_capability() gives it."
        )
    return int(parts[1]), int(parts[2] or 0)
