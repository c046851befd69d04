"""The prefixes that DataParallel and torch.compile put into names, and how to see past them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import nn

from fxsize.checkpoints.contents import joined
from fxsize.checkpoints.errors import MAX_NESTING, too_deep
from fxsize.internals.checkpoint_state import children

# FSDP and checkpoint_wrapper keep these out of a state dict themselves, but a pickled model has them.
_HIDDEN = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
WRAPPER_NAMES = ("module", "_orig_mod", *_HIDDEN)


def wrapped_paths(model: nn.Module) -> set[str]:
    """The paths, as a state dict spells them, whose last part only names what a wrapper holds."""
    paths = set()
    pending = [("", model)]
    while pending:
        path, module = pending.pop()
        parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
        for name, child in children(module).items():
            child_path = path if name in _HIDDEN else joined(path, name)
            if name == "_orig_mod" or (parallel and name == "module"):
                paths.add(child_path)
            pending.append((child_path, child))
    return paths


def without_wrappers(name: str, wrapped: set[str]) -> str:
    parts = [part for part in name.split(".") if part not in _HIDDEN]
    return ".".join(part for end, part in enumerate(parts, 1) if ".".join(parts[:end]) not in wrapped)


@dataclass(eq=False)
class _Node:
    """One level of a tree of dotted names."""

    path: str
    children: dict[str, "_Node"] = field(default_factory=dict)
    is_entry: bool = False
    shape: object = None


def _tree(shapes: Mapping[str, object]) -> _Node:
    root = _Node("")
    for name, shape in shapes.items():
        if name.count(".") > MAX_NESTING:
            raise too_deep()
        node, end = root, -1
        for part in name.split("."):
            end += len(part) + 1
            if part not in node.children:
                node.children[part] = _Node(name[:end])
            node = node.children[part]
        node.is_entry, node.shape = True, shape
    return root


_Pair = tuple[_Node, _Node]


class Alignment:
    """Spells a file's names as the model would, leaving out or putting in wrappers where more entries then match.

    The choice is made for a whole subtree, never for one name, and names that match as they stand win every tie.
    That keeps a real child called `module` apart from DataParallel's.
    """

    def __init__(self, in_file: Mapping[str, object], in_model: Mapping[str, object]) -> None:
        self._best: dict[_Pair, tuple[float, list[_Pair]]] = {}
        self._paths: dict[str, str] = {}
        pending = [(_tree(in_file), _tree(in_model))]
        self._score(*pending[0])
        while pending:
            saved, wanted = pending.pop()
            self._paths[saved.path] = wanted.path
            pending.extend(self._best[saved, wanted][1])

    def translate(self, name: str) -> str:
        """The model's spelling of an entry or a module of the file, whether or not the model has it."""
        known = name
        while known not in self._paths:
            known = known.rpartition(".")[0]
        rest = name[len(known) + bool(known) :]
        return joined(self._paths[known], rest) if rest else self._paths[known]

    def _score(self, saved: _Node, wanted: _Node) -> float:
        if (saved, wanted) not in self._best:
            best: tuple[float, list[_Pair]] = (-1.0, [])
            for pairs in _readings(saved, wanted):
                score = 0.0
                for pair in pairs:
                    # A module in common counts a little, for files whose entries a module will rename.
                    score += self._score(*pair) + 0.001 * (pair[0] is not saved and pair[1] is not wanted)
                if score > best[0]:
                    best = score, pairs
            own = 1.0 + (saved.shape == wanted.shape) if saved.is_entry and wanted.is_entry else 0.0
            self._best[saved, wanted] = best[0] + own, best[1]
        return self._best[saved, wanted][0]


def _readings(saved: _Node, wanted: _Node) -> Iterable[list[_Pair]]:
    as_spelled = [(child, wanted.children[name]) for name, child in saved.children.items() if name in wanted.children]
    yield as_spelled
    for name in WRAPPER_NAMES:
        inner = saved.children.get(name)
        if inner and inner.children and (len(saved.children) == 1 or _is_wrapper_among_others(name, saved, wanted)):
            yield [(inner, wanted), *(pair for pair in as_spelled if pair[0] is not inner)]
        if list(wanted.children) == [name] and wanted.children[name].children:
            yield [(saved, wanted.children[name])]


def _is_wrapper_among_others(name: str, saved: _Node, wanted: _Node) -> bool:
    """AveragedModel has a counter beside `module`; an edited file may have lost the prefix from some names only."""
    others = {other: node for other, node in saved.children.items() if other != name}
    if name in wanted.children or others.keys() & saved.children[name].children.keys():
        return False
    return len(others) < len(saved.children[name].children) or all(
        other in wanted.children or not node.children for other, node in others.items()
    )
