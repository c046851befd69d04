"""An analysis's ops, nested under the modules that ran them and folded to a depth. Tables and graphs both draw this."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fxsize.errors import OptionError
from fxsize.results.analysis import Analysis, ModuleInfo, Op, TensorInfo

# A fold with fewer leaves than this shows next to nothing, so the next level is shown in part instead.
_FEWEST_USEFUL_LEAVES = 8


@dataclass(eq=False, slots=True)
class Span:
    """The ops `start:stop`: one op, a module's consecutive ops, or neighbours that were merged to save room.

    Since a span is consecutive, folding it to one node never makes a cycle, even for a module that is called twice.
    """

    kind: str  # "op", "module" or "merged"
    name: str  # relative to the span that holds it
    module: str
    target: str
    level: int
    start: int
    stop: int
    # An op is one object, which every fold shares: more would set off full collections of the process's heap.
    children: Sequence["Span"] = ()

    def walk(self) -> Iterator["Span"]:
        """Every span below this one, each before its children."""
        for child in self.children:
            yield child
            yield from child.walk()

    def leaves(self) -> list["Span"]:
        return [span for span in self.walk() if not span.children]


@dataclass(frozen=True)
class Totals:
    """An op's columns, for a whole span. `inputs` and `outputs` are the tensors that cross its border."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    output_bytes: int
    allocated_bytes: int
    live_bytes: int
    live_at_peak: bool
    params: int
    trainable_params: int
    flops: int | None
    kernel_size: tuple[int, ...] | None = None
    location: str | None = None


def check_depth(depth: object) -> None:
    if depth is not None and (isinstance(depth, bool) or not isinstance(depth, int) or depth < 1):
        raise OptionError(f"depth must be a whole number of at least 1, or None, not {depth!r}.")


class Outline:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self._modules = {module.path: module for module in analysis.modules}
        self._root = Span("module", analysis.model_name, "", analysis.model_name, 0, 0, len(analysis.ops))
        self._nest_ops()
        self.deepest = max((span.level for span in self._root.walk()), default=1)

    def _nest_ops(self) -> None:
        lineages: dict[str, list[str]] = {}
        entered = [self._root]
        members: dict[Span, list[Span]] = defaultdict(list)
        for index, op in enumerate(self.analysis.ops):
            if op.module not in lineages:
                lineages[op.module] = self._lineage(op.module)
            is_leaf_module = op.call == "module" and bool(op.module)
            holders = lineages[op.module][:-1] if is_leaf_module else lineages[op.module]
            kept = 0
            while kept < min(len(holders), len(entered) - 1) and entered[kept + 1].module == holders[kept]:
                kept += 1
            del entered[kept + 1 :]
            for path in holders[kept:]:
                info = self._modules.get(path)
                name = _relative(path, entered[-1].module)
                span = Span("module", name, path, info.type if info else "", len(entered), index, index)
                members[entered[-1]].append(span)
                entered.append(span)
            name = _relative(op.module, entered[-1].module) if is_leaf_module else op.name
            members[entered[-1]].append(Span("op", name, op.module, op.target, len(entered), index, index + 1))
            for span in entered[1:]:
                span.stop = index + 1
        for holder, children in members.items():
            holder.children = children

    def _lineage(self, path: str) -> list[str]:
        """The paths from the root's child down to `path`."""
        lineage: list[str] = []
        while path and path not in lineage:
            lineage.append(path)
            info: ModuleInfo | None = self._modules.get(path)
            path = (info.parent or "") if info else path.rpartition(".")[0]
        return lineage[::-1]

    def fold(self, depth: int | None = None, most_siblings: int | None = None) -> Span:
        """The root, with modules at level `depth` closed, and the middle of longer lists of siblings merged."""

        def folded(span: Span) -> Span:
            if not span.children:
                return span
            children = () if span.level == depth else span.children
            if most_siblings and len(children) > most_siblings:
                children = _merge_middle(span, most_siblings)
            children = [folded(child) for child in children]
            return Span(span.kind, span.name, span.module, span.target, span.level, span.start, span.stop, children)

        return folded(self._root)

    def folds_within(self, most_spans: int) -> Iterator[Span]:
        """The folds that have at most `most_spans` spans, the most telling first. The last has three leaves at most."""
        spans = Counter(span.level for span in self._root.walk())
        sizes = list(itertools.accumulate(spans[level] for level in range(1, self.deepest + 1)))
        for depth in range(min(self.deepest, 1 + sum(size <= most_spans for size in sizes)), 0, -1):
            if sizes[depth - 1] <= most_spans:
                yield self.fold(depth)
            if depth == 1 or len(self.fold(depth - 1).leaves()) < _FEWEST_USEFUL_LEAVES:
                for siblings in (48, 24, 12, 6, 3):
                    root = self.fold(depth, siblings)
                    if sum(1 for _ in root.walk()) <= most_spans:
                        yield root

    def full_name(self, span: Span) -> str:
        """A name that needs no tree around it: a module's path, or a function's name after its module's path."""
        if span.kind == "module" or (span.kind == "op" and span.module and self.ops(span)[0].call == "module"):
            return span.module
        return f"{span.module}: {span.name}" if span.module else span.name

    def ops(self, span: Span) -> Sequence[Op]:
        return self.analysis.ops[span.start : span.stop]

    def totals(self, span: Span) -> Totals:
        ops = self.ops(span)
        single = ops[0] if span.kind == "op" else None
        outputs = single.outputs if single else self._escaping(span)
        inside = {op.name for op in ops}
        entering = dict.fromkeys(edge for op in ops for edge in op.inputs if edge.source not in inside)
        flops = [op.flops for op in ops if op.flops is not None]
        return Totals(
            inputs=tuple(edge.tensor for edge in (single.inputs if single else entering)),
            outputs=outputs,
            output_bytes=single.output_bytes if single else sum(tensor.bytes for tensor in outputs),
            allocated_bytes=sum(op.allocated_bytes for op in ops),
            live_bytes=max(op.live_bytes for op in ops),
            live_at_peak=any(op.live_at_peak for op in ops),
            params=sum(op.params for op in ops),
            trainable_params=sum(op.trainable_params for op in ops),
            flops=sum(flops) if flops else None,
            kernel_size=single.kernel_size if single else None,
            location=single.location if single else None,
        )

    def columns(self, span: Span, totals: Totals) -> dict[str, Any]:
        """The attributes of an `Op` that are single values, for an op or a closed module alike."""
        op = self.analysis.ops[span.start] if span.kind == "op" else None
        only = totals.outputs[0] if len(totals.outputs) == 1 else None
        return {
            "name": op.name if op else span.module,
            "module": span.module,
            "target": span.target,
            "call": op.call if op else "module",
            "shape": only and only.shape,
            "dtype": only and only.dtype,
            **{name: value for name, value in vars(totals).items() if name not in ("inputs", "outputs")},
        }

    def _escaping(self, span: Span) -> tuple[TensorInfo, ...]:
        ops, last_reads = self.ops(span), self._last_reads
        escaping = (tensor for op in ops for tensor in op.outputs if last_reads.get((op.name, tensor), -1) >= span.stop)
        return tuple(escaping) or ops[-1].outputs

    @cached_property
    def _last_reads(self) -> dict[tuple[str, TensorInfo], int]:
        readers = [*(op.inputs for op in self.analysis.ops), self.analysis.outputs]
        return {(edge.source, edge.tensor): index for index, edges in enumerate(readers) for edge in edges}


def _relative(path: str, holder: str) -> str:
    return path.removeprefix(f"{holder}.") if holder else path


def _merge_middle(holder: Span, most: int) -> list[Span]:
    head = most * 2 // 3 - 1
    tail = most - 1 - head
    middle = holder.children[head:-tail]
    first, last = middle[0], middle[-1]
    target = (
        f"{len(middle):,} x {first.target}" if len({span.target for span in middle}) == 1 else f"{len(middle):,} more"
    )
    merged = Span("merged", f"{first.name} to {last.name}", holder.module, target, first.level, first.start, last.stop)
    return [*holder.children[:head], merged, *holder.children[-tail:]]


def fold_in_words(root: Span) -> str:
    """How `root` was folded: "folded to depth 2". Empty where every op is shown."""
    closed = [span for span in root.leaves() if span.kind != "op"]
    depth = max((span.level for span in closed if span.kind == "module"), default=None)
    merged = any(span.kind == "merged" for span in closed)
    words = (depth and f"folded to depth {depth}", merged and "long runs of siblings merged")
    return ", ".join(word for word in words if word)
