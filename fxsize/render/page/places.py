"""Linking the ops that a budget records to the ops of the graph.

A budget knows an aten op and a module: a place. The graph knows calls as the model's code wrote them. The module
path is common to both, and within a module the names often match.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fxsize.results.analysis import Op

# Calls that reach the dispatcher under other names.
_KERNELS = {
    "linear": ("addmm", "mm"),
    "matmul": ("mm", "bmm"),
    "relu": ("threshold",),
    "softmax": ("safesoftmax",),
    "einsum": ("bmm",),
    "truediv": ("div",),
    "crossentropy": ("logsoftmax", "nllloss", "nllloss2d"),
    **dict.fromkeys(("iadd", "radd"), ("add",)),
    **dict.fromkeys(("imul", "rmul"), ("mul",)),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), ("convolution",)),
    **dict.fromkeys(("contiguous", "reshape", "flatten"), ("clone",)),
    **dict.fromkeys(("to", "float", "half", "bfloat16", "type", "typeas"), ("tocopy",)),
}
_DECORATIONS = {"native", "cudnn", "forward", "backward", "data", "with", "indices", "flash", "efficient", "for", "cpu"}


@dataclass(frozen=True)
class Place:
    module: str
    op: str
    graph_ops: list[int]


class Places:
    def __init__(self, graph_ops: Sequence[Op]) -> None:
        self.all: list[Place] = []
        self._numbers: dict[tuple[str, str], int] = {}
        self._named: dict[str, int] = {}
        self._whole_modules: dict[str, list[int]] = defaultdict(list)
        self._calls: dict[tuple[str, str], list[int]] = defaultdict(list)
        for number, op in enumerate(graph_ops):
            self._named[op.name] = number
            if op.call == "module":
                self._whole_modules[op.module].append(number)
            else:
                stem = _stem(op.target)
                for kernel in (stem, *_KERNELS.get(stem, ())):
                    self._calls[op.module, kernel].append(number)

    def of_kernel(self, module: str, op: str) -> int:
        """The place of an aten op. It matches every call in the module that may have run it."""
        if (module, op) not in self._numbers:
            self._add(Place(module, op, self._whole_modules.get(module) or self._calls.get((module, _stem(op)), [])))
        return self._numbers[module, op]

    def of_graph_op(self, module: str, name: str) -> int:
        if (module, name) not in self._numbers:
            self._add(Place(module, name, [self._named[name]]))
        return self._numbers[module, name]

    def _add(self, place: Place) -> None:
        self._numbers[place.module, place.op] = len(self.all)
        self.all.append(place)


def _stem(name: str) -> str:
    """ "aten._log_softmax_backward_data.default" and "log_softmax" both become "logsoftmax"."""
    name = name.removeprefix("aten::").removeprefix("aten.").partition(".")[0]
    return "".join(word for word in name.lower().split("_") if word not in _DECORATIONS)
