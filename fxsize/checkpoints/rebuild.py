"""What the names in a pickle mean. Each known one is a small function here; nothing is ever imported."""

import math
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fxsize.checkpoints.errors import MAX_DIMENSIONS, damaged
from fxsize.checkpoints.source import Storage
from fxsize.checkpoints.stored import (
    CompositeTensor,
    DenseTensor,
    Placeholder,
    StoredTensor,
    number_format,
    tensors_in,
)
from fxsize.internals.checkpoint_state import quantized_tensor

# vars(), because getattr(torch, name) imports submodules on demand.
_CONSTANTS = {
    f"torch.{name}": value
    for name, value in list(vars(torch).items())
    if isinstance(value, torch.dtype | torch.layout | torch.qscheme)
}
_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "QInt32Storage": torch.qint32,
    "QInt8Storage": torch.qint8,
    "QUInt2x4Storage": torch.quint2x4,
    "QUInt4x2Storage": torch.quint4x2,
    "QUInt8Storage": torch.quint8,
    "ShortStorage": torch.int16,
    "UntypedStorage": torch.uint8,
}
QUANTIZED_AS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_PACKED = (torch.quint4x2, torch.quint2x4)
_STRUCT_CODES = dict(zip("b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split(), "?bhiqBHIQefd", strict=True))  # noqa: SIM905
_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "torch.tensor": "torch._tensor",
}


class Name(Placeholder):
    """A class or a function that the file refers to, as opposed to an instance."""


@dataclass(frozen=True, eq=False)
class TypedStorage:
    storage: Storage
    dtype: torch.dtype
    offset: int = 0  # files from before torch 0.4 have views of storages


def look_up(module: str, name: str) -> object:
    full_name = f"{_RENAMED_MODULES.get(module, module)}.{name}"[:500]
    return _CONSTANTS[full_name] if full_name in _CONSTANTS else Name(full_name)


def call(function: object, arguments: tuple[Any, ...]) -> object:
    """What calling `function` would have made."""
    if not isinstance(function, Placeholder):
        raise damaged("it calls something that is not a class or a function")
    rebuild = _REBUILDERS.get(function.class_name) if isinstance(function, Name) else None
    return rebuild(*arguments) if rebuild else Placeholder(function.class_name, arguments)


def storage_dtype(storage_class: object) -> torch.dtype:
    name = storage_class.class_name.rpartition(".")[2] if isinstance(storage_class, Name) else "?"
    if name not in _STORAGE_DTYPES:
        raise damaged(f"it has a storage of the unknown type {name!r}")
    return _STORAGE_DTYPES[name]


def count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise damaged("a size or an offset in its header is not a whole number in range")
    return value


def counts(values: Any) -> tuple[int, ...]:
    if not isinstance(values, tuple | list) or len(values) > MAX_DIMENSIONS:
        raise damaged(f"a shape in its header is not a list of at most {MAX_DIMENSIONS} sizes")
    return tuple([count(value) for value in values])


def shape_of(values: object) -> tuple[int, ...]:
    shape = counts(values)
    count(16 * math.prod(size or 1 for size in shape))
    return shape


def hashable(key: Any) -> Any:
    """`key`, if hashing it is safe: a nested tuple can take for ever, and huge integers can all collide."""
    if type(key) is str:
        return key
    parts = [key]
    for part in parts:
        if isinstance(part, tuple | frozenset):
            parts.extend(part)
        if len(parts) > 1000 or (type(part) is int and part.bit_length() > 128):
            raise damaged("a key in its header is unreasonably large")
    return key


def _of_type(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise damaged(f"its header has a {type(value).__name__} in place of a {kind.__name__}")
    return value


def _dense(typed: Any, offset: Any, shape: Any, stride: Any, dtype: Any = None, flags: Any = None) -> DenseTensor:
    flags = flags if isinstance(flags, dict) else {}
    tensor = DenseTensor(
        shape_of(shape),
        _of_type(typed, TypedStorage).dtype if dtype is None else _of_type(dtype, torch.dtype),
        storage=_of_type(typed, TypedStorage).storage,
        offset=typed.offset + count(offset),
        stride=counts(stride),
        negated=bool(flags.get("neg")),
        conjugated=bool(flags.get("conj")),
    )
    if tensor.dtype in QUANTIZED_AS or tensor.dtype in _PACKED:
        raise damaged("a quantised tensor in it has no scale")
    if tensor.span and (tensor.offset + tensor.span) * tensor.dtype.itemsize > tensor.storage.nbytes:
        raise damaged("a tensor reaches past the end of its storage")
    return tensor


def _tensor_v2(typed: Any, offset: Any, shape: Any, stride: Any, *rest: Any) -> DenseTensor:
    return _dense(typed, offset, shape, stride, flags=rest[2] if len(rest) > 2 else None)


def _tensor_v3(typed: Any, offset: Any, shape: Any, stride: Any, _grad: Any, _hooks: Any, *rest: Any) -> DenseTensor:
    return _dense(typed, offset, shape, stride, *rest)


def _meta_tensor(dtype: Any, shape: Any, *_: Any) -> StoredTensor:
    obstacle = "was saved from the meta device, without values"
    return StoredTensor(shape_of(shape), _of_type(dtype, torch.dtype), obstacle=obstacle, device="meta")


def _wrapper_subclass(cls: Any, dtype: Any, shape: Any, *_: Any) -> StoredTensor:
    obstacle = f"is a {_of_type(cls, Name).class_name}, which only its own code can rebuild"
    return StoredTensor(shape_of(shape), _of_type(dtype, torch.dtype), obstacle=obstacle)


def _subclass(function: Any, _cls: Any, arguments: Any, state: Any) -> object:
    if function.class_name.startswith("torch._tensor."):
        raise damaged("a tensor in it is rebuilt from itself")
    tensor = call(function, arguments)
    if isinstance(tensor, StoredTensor) and tensor.obstacle:
        inner = state.values() if isinstance(state, dict) else state if isinstance(state, tuple) else ()
        return replace(tensor, parts=tuple(part for item in tensors_in(list(inner)) for part in item.dense_parts()))
    return tensor


def _sparse(layout: Any, data: Any) -> CompositeTensor:
    number = 2 if layout is torch.sparse_coo else 3
    parts = tuple(_of_type(part, DenseTensor) for part in data[:number])
    shape = shape_of(data[number])
    if layout is torch.sparse_coo:
        assemble = partial(torch.sparse_coo_tensor, size=shape, check_invariants=True)
    else:
        assemble = partial(torch.sparse_compressed_tensor, size=shape, layout=layout, check_invariants=True)
    return CompositeTensor(shape, parts[-1].dtype, parts, layout=_of_type(layout, torch.layout), assemble=assemble)


def _quantized(typed: Any, offset: Any, shape: Any, stride: Any, scheme: Any, *_: Any) -> StoredTensor:
    dtype = _of_type(typed, TypedStorage).dtype
    if dtype in _PACKED:
        whole = _dense(typed, 0, [typed.storage.nbytes], [1], torch.uint8)
        return StoredTensor(shape_of(shape), dtype, (whole,), obstacle="packs several quantised values in a byte")
    integers = _dense(typed, offset, shape, stride, QUANTIZED_AS[dtype])
    _, scale, zero_point, *axis = scheme
    if isinstance(scale, DenseTensor):
        parts = (integers, scale, _of_type(zero_point, DenseTensor))
        return CompositeTensor(integers.shape, dtype, parts, assemble=partial(quantized_tensor, axis=axis[0]))
    assemble = partial(quantized_tensor, scale=scale, zero_point=zero_point, axis=axis[0] if axis else None)
    return CompositeTensor(integers.shape, dtype, (integers,), assemble=assemble)


def _from_device(tensor: Any, _dtype: Any, device: Any, *_: Any) -> StoredTensor:
    return replace(_of_type(tensor, StoredTensor), device=_of_type(device, str))


def _device(*arguments: Any) -> object:
    try:
        return torch.device(*arguments)
    except RuntimeError:  # a backend that is not installed here
        return Placeholder("torch.device", arguments)


def _numpy_scalar(dtype: Any, data: Any = None) -> object:
    code = number_format(dtype)
    if code is None or code[1:] not in _STRUCT_CODES:
        return Placeholder("numpy.generic", (dtype, data))
    return struct.unpack(code[0] + _STRUCT_CODES[code[1:]], _bytes(data))[0]


def _bytes(data: Any = b"", _encoding: Any = None) -> bytes:
    return data.encode("latin-1") if isinstance(data, str) else bytes(_of_type(data, bytes))


def _pairs(items: Any) -> Iterable[tuple[Any, Any]]:
    return items.items() if isinstance(items, dict) else [(hashable(key), value) for key, value in items]


def _instance(cls: Any, *arguments: Any) -> Placeholder:
    return Placeholder(_of_type(cls, Placeholder).class_name, arguments)


def _first(value: Any, *_: Any) -> Any:
    return value


_REBUILDERS: dict[str, Callable[..., object]] = {
    "_codecs.encode": _bytes,
    "builtins.bytearray": lambda *data: bytearray(_bytes(*data)),
    "builtins.bytes": _bytes,
    "builtins.complex": lambda real, imaginary: complex(real, imaginary),
    "builtins.frozenset": lambda items=(): frozenset(map(hashable, items)),
    "builtins.set": lambda items=(): set(map(hashable, items)),
    "collections.Counter": lambda items=(): Counter(dict(_pairs(items))),
    "collections.OrderedDict": lambda items=(): OrderedDict(_pairs(items)),
    "collections.defaultdict": lambda *_: {},
    "copyreg.__newobj__": _instance,
    "copyreg._reconstructor": lambda cls, _base, state: _instance(cls, *([] if state is None else [state])),
    "numpy._core.multiarray._reconstruct": lambda *_: Placeholder("numpy.ndarray"),
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "torch.Size": lambda sizes: torch.Size(counts(sizes)),
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_wrapper_subclass": _wrapper_subclass,
    "torch.device": _device,
    "torch.nn.parameter.Parameter": _first,
    "torch.serialization._get_layout": lambda name: _CONSTANTS[_of_type(name, str)],
    "torch.torch_version.TorchVersion": _first,
}
