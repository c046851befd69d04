"""Reads a pickle as data.

`pickletools` decodes the instructions and this module carries them out. A restricted `pickle.Unpickler` is not
enough: it allocates whatever a length or a memo index asks for, hashes keys of any depth, and lets a file set
attributes on whatever `find_class` returns.
"""

import pickletools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from fxsize.checkpoints.errors import MAX_INSTRUCTIONS, MAX_NESTING, damaged, past_limit, too_deep
from fxsize.checkpoints.lookahead import count_ahead
from fxsize.checkpoints.rebuild import Name, call, hashable, look_up
from fxsize.checkpoints.stored import Placeholder, StoredTensor

_VALUES = ("int", "int_or_bool", "float", "str", "bytes", "bytes_or_str", "bytearray")
_LITERALS = {op.name for op in pickletools.opcodes if op.arg and op.stack_after and op.stack_after[0].name in _VALUES}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY = {"EMPTY_TUPLE": tuple, "EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_CONTAINERS = (tuple, list, dict, set, frozenset, Placeholder)
_LOOK_AHEAD_EVERY = 50_000  # instructions; most headers end sooner


def unpickle(stream: Any, file: BinaryIO, persistent_load: Callable[[Any], object]) -> Any:
    """The next pickle in `stream`, which reads `file`. Malformed input raises Unreadable or a built-in error."""
    return _Machine(file, persistent_load).run(stream)


class _Machine:
    def __init__(self, file: BinaryIO, persistent_load: Callable[[Any], object]) -> None:
        self.file = file
        self.persistent_load = persistent_load
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.depths: dict[int, int] = {}  # by id; set whenever a container is made, so never stale
        self.work = 0
        self.next_check = min(_LOOK_AHEAD_EVERY, MAX_INSTRUCTIONS)
        self.counted_to = 0  # a position in the file

    def run(self, stream: Any) -> Any:
        memo: dict[int, Any] = {}
        argument: Any
        for opcode, argument, _ in pickletools.genops(stream):
            self.work += 1
            name = opcode.name
            if self.work > self.next_check and name != "STOP":
                self.check_work()
            if name in _LITERALS:
                self.stack.append(argument)
            elif name in ("LONG_BINPUT", "BINPUT", "PUT"):
                memo[hashable(argument) if name == "PUT" else argument] = self.stack[-1]
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                self.stack.append(memo[argument])
            elif name == "MEMOIZE":
                memo[len(memo)] = self.stack[-1]
            elif name in _CONSTANTS:
                self.stack.append(_CONSTANTS[name])
            elif name not in ("PROTO", "FRAME", "STOP"):
                self.perform(name, argument)
        return self.stack.pop()

    def check_work(self) -> None:
        left, ahead = MAX_INSTRUCTIONS - self.work, 0
        if self.file.tell() >= self.counted_to:
            ahead, self.counted_to = count_ahead(self.file, left)
        if ahead > left:
            raise past_limit(f"its header has more than the limit of {MAX_INSTRUCTIONS:,} instructions")
        self.next_check = min(self.work + _LOOK_AHEAD_EVERY, MAX_INSTRUCTIONS)

    def perform(self, name: str, argument: Any) -> None:
        if name == "MARK":
            self.outer_stacks.append(self.stack)
            self.stack = []
            if len(self.outer_stacks) > MAX_NESTING:
                raise too_deep()
        elif name in ("TUPLE", "LIST", "FROZENSET"):
            items = self.marked()
            self.push(frozenset(map(hashable, items)) if name == "FROZENSET" else _EMPTY[f"EMPTY_{name}"](items), items)
        elif name in _TUPLE_LENGTHS:
            items = self.popped(_TUPLE_LENGTHS[name])
            self.push(tuple(items), items)
        elif name in _EMPTY:
            self.push(_EMPTY[name](), ())
            if not self.outer_stacks and len(self.stack) > 4 * MAX_NESTING:  # each one waits to be filled
                raise too_deep()
        elif name in ("REDUCE", "NEWOBJ"):
            self.push_call(*self.popped(2))
        elif name == "BINPERSID":
            self.stack.append(self.persistent_load(self.stack.pop()))
        elif name in ("SETITEM", "SETITEMS", "DICT"):
            items = self.popped(2) if name == "SETITEM" else self.marked()
            if name == "DICT":
                self.push({}, ())
            target = self.filling(items, dict, "items")
            for key, value in zip(items[::2], items[1::2], strict=True):
                target[hashable(key)] = value
        elif name in ("APPEND", "APPENDS"):
            items = self.popped(1) if name == "APPEND" else self.marked()
            self.filling(items, list, "elements").extend(items)
        elif name == "ADDITEMS":
            items = self.marked()
            self.filling(items, set, None).update(map(hashable, items))
        elif name == "BUILD":
            self.build(self.stack.pop())
        else:
            self.perform_rare(name, argument)

    def perform_rare(self, name: str, argument: Any) -> None:
        if name == "GLOBAL":
            self.push(look_up(*argument.split(" ", 1)), ())
        elif name == "STACK_GLOBAL":
            module, attribute = self.popped(2)
            if not isinstance(module, str) or not isinstance(attribute, str):
                raise damaged("a class in its header has no name")
            self.push(look_up(module[:500], attribute[:500]), ())
        elif name in ("EXT1", "EXT2", "EXT4"):
            self.push(Name(f"extension {argument}"), ())
        elif name == "NEWOBJ_EX":
            cls, arguments, keywords = self.popped(3)
            self.push_call(cls, (*arguments, keywords))
        elif name == "INST":
            self.push_call(look_up(*argument.split(" ", 1)), tuple(self.marked()))
        elif name == "OBJ":
            cls, *arguments = self.marked()
            self.push_call(cls, tuple(arguments))
        elif name == "POP" and self.stack:
            self.stack.pop()
        elif name in ("POP", "POP_MARK"):
            self.marked()
        elif name == "DUP":
            self.stack.append(self.stack[-1])
        else:
            raise damaged(f"its header has the pickle instruction {name}, which torch.save does not write")

    def marked(self) -> list[Any]:
        items, self.stack = self.stack, self.outer_stacks.pop()
        return items

    def popped(self, number: int) -> list[Any]:
        return [self.stack.pop() for _ in range(number)][::-1]

    def push(self, value: object, children: Iterable[object]) -> None:
        if isinstance(value, _CONTAINERS):
            self.depths[id(value)] = 0
            self.deepen(value, children)
        self.stack.append(value)

    def deepen(self, container: object, children: Iterable[object]) -> None:
        depth = self.depths.get(id(container), 0)
        for child in children:
            if isinstance(child, _CONTAINERS):
                depth = max(depth, self.depths.get(id(child), 0) + 1)
        if depth > MAX_NESTING:
            raise too_deep()
        self.depths[id(container)] = depth

    def push_call(self, function: object, arguments: object) -> None:
        if not isinstance(arguments, tuple):
            raise damaged("a call in its header has no arguments")
        for argument in arguments:  # one remembered value can be copied by any number of calls
            if isinstance(argument, str | bytes):
                self.work += len(argument) >> 6
            elif isinstance(argument, list | tuple | dict | set | frozenset):
                self.work += len(argument) >> 1
        self.work += len(arguments) >> 3
        self.push(call(function, arguments), arguments)

    def filling(self, items: list[Any], kind: type, attribute: str | None) -> Any:
        """The container on top of the stack, which is about to take `items`."""
        target = self.stack[-1]
        self.deepen(target, items)
        if type(target) is Placeholder and attribute:
            return getattr(target, attribute)
        if not isinstance(target, kind):
            raise damaged(f"its header fills a {type(target).__name__} as if it were a {kind.__name__}")
        return target

    def build(self, state: object) -> None:
        target = self.stack[-1]
        if type(target) is Placeholder:
            self.deepen(target, [state])
            target.state = state
        elif type(target) is OrderedDict:
            if isinstance(state, dict) and isinstance(state.get("_metadata"), dict):
                target._metadata = state["_metadata"]  # type: ignore[attr-defined]
        elif not isinstance(target, StoredTensor | dict | str):
            raise damaged(f"its header sets the state of a {type(target).__name__}")
