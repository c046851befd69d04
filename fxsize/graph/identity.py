"""A table keyed by the identity of tensors or storages, which keeps none of them alive."""

import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ByIdentity(Generic[T]):
    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, key: Any) -> T | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None  # an id is reused once its owner dies

    def __setitem__(self, key: Any, value: T) -> None:
        self._entries[id(key)] = (weakref.ref(key), value)
