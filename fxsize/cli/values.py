"""Reading the values of flags. Each function is an argparse `type`, and needs no torch."""

import ast
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

from fxsize.units import GIB, KIB, MIB, TIB

T = TypeVar("T")

# Letters in a shape, and the flags that give them their values.
SIZE_LETTERS = {"B": "batch", "S": "seq", "R": "resolution"}

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_BYTES = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?)\s*([kmgt]?)(?:i?b)?", re.IGNORECASE)
_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SHAPE_EXAMPLES = "64,3,224,224, 64x3x224x224 or input_ids=8,512:int64"


@dataclass(frozen=True)
class InputSpec:
    """One --input."""

    shape: tuple[int | str, ...]
    name: str | None = None
    dtype: str | None = None
    batch_dim: int | None = 0
    fill: float | None = None


def input_spec(text: str) -> InputSpec:
    """[NAME=]SHAPE[:DTYPE][:fill=NUMBER][:batch_dim=INDEX]"""
    first, *rest = (part.strip() for part in text.split(":"))
    if first.isidentifier() and rest and re.match(r"[0-9(\[]", rest[0]) and not _is_shape(first):  # NAME:SHAPE
        first = f"{first}={rest.pop(0)}"
    name, has_name, shape_text = (part.strip() for part in first.rpartition("="))
    if has_name and not name.isidentifier():
        raise ArgumentTypeError(f"{name!r} is not the name of an argument. Write an input as {_SHAPE_EXAMPLES}.")
    shape = _shape(shape_text)
    options: dict[str, Any] = {"batch_dim": shape.index("B") if "B" in shape else 0}
    for part in rest:
        key, has_value, value = (word.strip() for word in part.partition("="))
        if not has_value or key == "dtype":
            options["dtype"] = value or key or None
        elif key.replace("-", "_") in ("fill", "batch_dim"):
            options[key.replace("-", "_")] = literal(value)
        else:
            raise ArgumentTypeError(f"an input takes a dtype, fill=NUMBER and batch_dim=INDEX, not {part!r}.")
    if not isinstance(options["batch_dim"], int | None):
        raise ArgumentTypeError(f"batch_dim is the index of a dimension, or none; not {options['batch_dim']!r}.")
    return InputSpec(shape, name or None, **options)


def _sizes(text: str) -> list[str]:
    inner = re.sub(r"^(?:torch\.Size)?[(\[]+|,?\s*[)\]]+$|,$", "", text.strip())
    return re.split(r"\s*[,xX×*]\s*|\s+", inner.strip()) if inner.strip() else []


def _is_shape(text: str) -> bool:
    return bool(text) and all(re.fullmatch(r"[0-9]{1,18}|[BSR]", size) for size in _sizes(text))


def _shape(text: str) -> tuple[int | str, ...]:
    if not _is_shape(text):
        raise ArgumentTypeError(
            f"{text!r} is not a shape. Give every size, the batch included, as in {_SHAPE_EXAMPLES}."
        )
    return tuple(size if size in SIZE_LETTERS else int(size) for size in _sizes(text))


def literal(text: str) -> Any:
    """A Python literal where the text is one, and otherwise the text."""
    if text.strip().lower() in _WORDS:
        return _WORDS[text.strip().lower()]
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def assignment(text: str) -> tuple[str, Any]:
    key, has_value, value = text.partition("=")
    if not has_value or not all(part.isidentifier() for part in key.strip().split(".")):
        raise ArgumentTypeError(f"expected NAME=VALUE, as in num_classes=10, not {text!r}.")
    return key.strip(), literal(value)


def _whole(text: str, least: int) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text.strip().replace("_", "")) or int(text.replace("_", "")) < least:
        raise ArgumentTypeError(f"expected a whole number of at least {least}, not {text!r}.")
    return int(text.replace("_", ""))


def positive(text: str) -> int:
    return _whole(text, 1)


def count(text: str) -> int:
    return _whole(text, 0)


def seconds(text: str) -> float:
    value = literal(text)
    if not isinstance(value, int | float) or not 0 < value < 1e9:
        raise ArgumentTypeError(f"expected a number of seconds, not {text!r}.")
    return float(value)


def fraction(text: str) -> float:
    value = literal(text.removesuffix("%"))
    if isinstance(value, int | float) and 0 <= (value := value / 100 if text.endswith("%") else value) < 1:
        return float(value)
    raise ArgumentTypeError(f"expected a share below 1, as in 0.1 or 10%, not {text!r}.")


def resolution(text: str) -> tuple[int, int]:
    sides = _sizes(text)
    if len(sides) not in (1, 2):
        raise ArgumentTypeError(f"expected a side or HEIGHTxWIDTH, as in 224 or 480x640, not {text!r}.")
    return positive(sides[0]), positive(sides[-1])


def byte_size(text: str) -> int:
    """Units are binary, however they are spelled, as they are for a device."""
    size = _BYTES.fullmatch(text.strip())
    if size is None:
        raise ArgumentTypeError(f"expected a size such as 4096, 10MiB or 24GiB, not {text!r}.")
    return int(Fraction(size[1]) * _UNITS[size[2].lower()])


def listed(read: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Values with commas between them."""

    def read_all(text: str) -> list[T]:
        values = [read(part.strip()) for part in text.split(",") if part.strip()]
        if not values:
            raise ArgumentTypeError("expected one value or more, with commas between them.")
        return values

    return read_all
