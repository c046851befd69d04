"""Results as plain JSON data, and back again. Both ways follow the dataclasses, so a new kind needs no code here."""

import dataclasses
import enum
import functools
import importlib
import inspect
import json
import math
import numbers
import os
import pkgutil
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, NoReturn

import fxsize.results
from fxsize.errors import FxsizeError
from fxsize.results.base import Deferred, Note, Result

SCHEMA_VERSION = 1

_LONGEST_DESCRIPTION = 200
_PLAIN = frozenset({str, int, bool, type(None)})


def to_dict(result: Result) -> dict[str, Any]:
    """The public fields and derived properties of `result`, under `schema_version` and `kind`."""
    return _record_data(result, set(), outermost=True)


def to_json(result: Result) -> str:
    return json.dumps(to_dict(result), indent=2, allow_nan=False) + "\n"


def _record_data(record: Any, enclosing: set[int], *, outermost: bool = False) -> dict[str, Any]:
    cls: type = type(record)
    data: dict[str, Any] = {}
    if isinstance(record, Result):
        data.update(schema_version=SCHEMA_VERSION, kind=record.kind)
    elif not cls.__module__.startswith("fxsize.results."):
        data["type"] = cls.__name__  # a settings object or a Card, which its fields alone would not identify
    for name in _public_fields(cls):
        data[name] = _plain(getattr(record, name), enclosing)
    for name in getattr(cls, "_derived", ()):
        # Advice holds dozens of budgets. Tracing each and storing its timeline would take minutes and megabytes.
        if not outermost and f"_{name}" in cls.__dataclass_fields__:  # type: ignore[attr-defined]
            continue
        try:
            data[name] = _plain(getattr(record, name), enclosing)
        except FxsizeError as error:
            data[name] = None
            note = dataclasses.asdict(Note(_unavailable_code(name), str(error)))
            if note not in data.setdefault("notes", []):
                data["notes"].append(note)
    return data


def _unavailable_code(part: str) -> str:
    return f"{part.replace('_', '-')}-unavailable"


@functools.cache
def _public_fields(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls) if not field.name.startswith("_"))


def _plain(value: Any, enclosing: set[int]) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, enum.Enum):
        return _plain(value.value, enclosing)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if not is_record and not isinstance(value, Mapping | list | tuple | Set):
        return describe_value(value)
    if id(value) in enclosing:
        return f"<{type(value).__name__} that contains itself>"
    enclosing.add(id(value))
    try:
        if is_record:
            return _record_data(value, enclosing)
        if isinstance(value, Mapping):
            return {_key(key): _plain(item, enclosing) for key, item in value.items()}
        items = [_plain(item, enclosing) for item in value]
        return sorted(items, key=str) if isinstance(value, Set) else items
    finally:
        enclosing.discard(id(value))


def _key(key: object) -> str:
    return str(key) if isinstance(key, str) else describe_value(key)


def describe_value(value: Any) -> str:
    """Text for a value that JSON cannot hold. It has no memory address, so two runs write the same file."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bytes | bytearray):
        return f"<{len(value):,} bytes>"
    if inspect.isclass(value) or inspect.isroutine(value):
        return ".".join(filter(None, (getattr(value, "__module__", None), getattr(value, "__qualname__", None))))
    try:
        if isinstance(getattr(value, "shape", None), tuple) and hasattr(value, "dtype"):
            dtype = str(value.dtype).removeprefix("torch.")
            return f"<{type(value).__name__} of shape {tuple(value.shape)}, {dtype}>"
        text = " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)).split())
    except Exception:  # the object is the user's, and its methods may do anything
        return f"<{type(value).__name__}>"
    return text if len(text) <= _LONGEST_DESCRIPTION else text[: _LONGEST_DESCRIPTION - 3] + "..."


def read_result(path: str | os.PathLike[str]) -> Result:
    """The result that `export` or `--json` wrote to `path`."""
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError as error:
        raise FxsizeError(f"Cannot read {name}: {error.strerror or error}.") from error
    try:
        data = json.loads(content)  # from bytes, json detects a BOM and the UTF-16 that PowerShell's > writes
    except (ValueError, RecursionError) as error:
        problem = "is empty" if not content.strip() else f"is not JSON ({error})"
        raise FxsizeError(f"{name} {problem}. Give a file that --json or export('result.json') wrote.") from error
    try:
        return from_dict(data)
    except FxsizeError as error:
        raise FxsizeError(f"{name}: {error}") from error


def from_dict(data: object) -> Result:
    """The result whose `to_dict()` is `data`. Keys that this version does not know are ignored."""
    if not isinstance(data, Mapping) or "schema_version" not in data:
        raise FxsizeError(
            "This is not an fxsize result: it has no top-level schema_version. "
            "Give what to_dict(), --json or export('result.json') produced."
        )
    version = data["schema_version"]
    if not _is_whole(version) or version < 1:
        raise FxsizeError(f"schema_version must be a whole number of at least 1, not {version!r}.")
    if version > SCHEMA_VERSION:
        raise FxsizeError(
            f"This result has schema_version {version}, and this fxsize reads up to version {SCHEMA_VERSION}. "
            "Upgrade with: pip install --upgrade fxsize"
        )
    try:
        return _read_any_result(data)
    except _Malformed as error:
        where = "".join(reversed(error.steps)).lstrip(".")
        raise FxsizeError(f"The saved result is damaged: {where} {error}. Export it again.") from None


class _Malformed(Exception):
    """Data that does not match its type. `steps` gathers the path to it, innermost first, as the error rises."""

    def __init__(self, problem: str, *steps: str) -> None:
        super().__init__(problem)
        self.steps = list(steps)


def _expected(what: str, value: object) -> NoReturn:
    found = json.dumps(value, default=repr, skipkeys=True)
    raise _Malformed(f"should be {what}, not {found if len(found) <= 40 else found[:37] + '...'}")


def _result_classes() -> dict[str, type[Result]]:
    for module in pkgutil.iter_modules(fxsize.results.__path__, "fxsize.results."):
        importlib.import_module(module.name)

    def descendants(cls: type[Result]) -> Iterator[type[Result]]:
        for subclass in cls.__subclasses__():
            yield subclass
            yield from descendants(subclass)

    return {cls.kind: cls for cls in descendants(Result) if "kind" in vars(cls)}


def _read_any_result(data: Any) -> Result:
    if not isinstance(data, Mapping):
        _expected("an object", data)
    classes = _result_classes()
    kind = data.get("kind")
    if not isinstance(kind, str) or kind not in classes:
        raise FxsizeError(
            f"Unknown kind of result {kind!r}. This fxsize reads: {', '.join(sorted(classes))}. "
            "If a newer fxsize wrote it, upgrade with: pip install --upgrade fxsize"
        )
    return _read_record(classes[kind], data)


Reader = Callable[[Any], Any]


def _read_at(step: str | int, read: Reader, value: object) -> Any:
    try:
        return read(value)
    except _Malformed as error:
        error.steps.append(f"[{step}]" if isinstance(step, int) else f".{step}")
        raise


def _read_record(cls: type, data: Any) -> Any:
    if not isinstance(data, Mapping):
        _expected("an object", data)
    values: dict[str, Any] = {}
    for field, read, deferred in _field_readers(cls):
        if deferred:
            part = field.name.removeprefix("_")
            if data.get(part) is None:
                values[field.name] = _absent_part(part, values.get("notes", ()))
            else:
                values[field.name] = Deferred.of(_read_at(part, read, data[part]))
        elif field.name in data and not field.name.startswith("_"):
            values[field.name] = _read_at(field.name, read, data[field.name])
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            if not field.name.startswith("_"):
                raise _Malformed("is missing", f".{field.name}")
            values[field.name] = None
    return cls(**values)


def _absent_part(part: str, notes: Sequence[Note]) -> Deferred[Any]:
    reasons = (note.message for note in notes if note.code == _unavailable_code(part))
    reason = next(reasons, f"This result was saved without its {part}. Compute it again to get one.")

    def fail() -> NoReturn:
        raise FxsizeError(reason)

    return Deferred(fail)


@functools.cache
def _field_readers(cls: type) -> tuple[tuple[dataclasses.Field[Any], Reader, bool], ...]:
    """Each field of `cls`, how to read it, and whether it is a `Deferred` part."""
    readers = []
    for field in dataclasses.fields(cls):
        if field.init:
            hint = _resolve(cls, field)
            deferred = typing.get_origin(hint) is Deferred
            readers.append((field, _reader(typing.get_args(hint)[0] if deferred else hint), deferred))
    return tuple(readers)


def _resolve(cls: type, field: dataclasses.Field[Any]) -> Any:
    """One field's type. A whole class cannot be resolved at once, since some fields name torch's types."""
    holder = types.SimpleNamespace(__annotations__={field.name: field.type})
    try:
        return typing.get_type_hints(holder, vars(sys.modules[cls.__module__]))[field.name]
    except (NameError, KeyError):
        return Any


def _reader(hint: Any) -> Reader:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return functools.partial(_read_union, [_reader(argument) for argument in arguments])
    if origin is typing.Literal:
        return lambda value: value if value in arguments else _expected(f"one of {list(arguments)}", value)
    if origin is type(None):
        return lambda value: None if value is None else _expected("null", value)
    if origin is Any or not isinstance(origin, type):
        return lambda value: value
    if origin is Result:
        return _read_any_result
    if dataclasses.is_dataclass(origin):
        return functools.partial(_read_record, origin)
    if issubclass(origin, enum.Enum):
        members = [member.value for member in origin]
        return lambda value: origin(value) if value in members else _expected(f"one of {members}", value)
    if origin is bool:
        return lambda value: value if isinstance(value, bool) else _expected("true or false", value)
    if origin is int:
        return _read_int
    if origin is float:
        return _read_float
    if issubclass(origin, str):
        return lambda value: origin(value) if isinstance(value, str) else _expected("text", value)
    if issubclass(origin, Mapping):
        key_hint, item_hint = arguments or (str, Any)
        return functools.partial(_read_mapping, key_hint is int, _reader(item_hint))
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        return functools.partial(_read_fixed_tuple, [_reader(argument) for argument in arguments])
    if origin in (tuple, list, set, frozenset, Sequence):
        container = tuple if origin is Sequence else origin
        return functools.partial(_read_items, container, _reader(arguments[0] if arguments else Any))
    return lambda value: value  # a class, callable or tensor was written as text, and stays text


def _is_whole(value: object) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())  # some tools rewrite 1 as 1.0


def _read_int(value: Any) -> int:
    return int(value) if _is_whole(value) else _expected("a whole number", value)


def _read_float(value: Any) -> float:
    if type(value) in (int, float) or value in ("inf", "-inf", "nan"):
        return float(value)
    _expected("a number", value)


def _read_union(readers: Sequence[Reader], value: object) -> Any:
    failures = []
    for read in readers:
        try:
            return read(value)
        except _Malformed as error:
            failures.append(error)
    raise max(failures, key=lambda error: len(error.steps))  # the alternative that matched furthest


def _read_items(container: type, read: Reader, value: object) -> Any:
    if not isinstance(value, list | tuple):
        _expected("a list", value)
    return container(_read_at(index, read, item) for index, item in enumerate(value))


def _read_fixed_tuple(readers: Sequence[Reader], value: object) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or len(value) != len(readers):
        _expected(f"a list of {len(readers)} items", value)
    return tuple(_read_at(index, read, value[index]) for index, read in enumerate(readers))


def _read_mapping(integer_keys: bool, read: Reader, value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        _expected("an object", value)
    if integer_keys and not all(re.fullmatch(r"-?\d+", str(key)) for key in value):
        _expected("an object with whole numbers as keys", value)
    return {int(key) if integer_keys else key: _read_at(str(key), read, item) for key, item in value.items()}
