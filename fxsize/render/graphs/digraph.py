"""An analysis as a networkx graph."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import networkx

from fxsize.render.graphs.flow import links
from fxsize.render.outline import Outline
from fxsize.results.analysis import Analysis, TensorInfo


def to_networkx(analysis: Analysis, *, depth: int | None = None) -> networkx.DiGraph:
    """Inputs, ops and outputs, keyed by name. With `depth`, a closed module is one node of kind "module"."""
    outline = Outline(analysis)
    graph: networkx.DiGraph = networkx.DiGraph(name=analysis.model_name)
    taken = {item.name for item in analysis.inputs} | {op.name for op in analysis.ops}
    uses: Counter[str] = Counter()

    def unused(stem: str) -> str:
        while (name := f"{stem}_{uses[stem]}" if uses[stem] else stem) in taken:
            uses[stem] += 1
        taken.add(name)
        return name

    node_of = {}
    for item in analysis.inputs:
        node_of[item.name] = item.name
        graph.add_node(item.name, kind="input", name=item.name, **_terminal(item.tensor))
    for span in outline.fold(depth).leaves():
        columns = outline.columns(span, outline.totals(span))
        if span.kind != "op":
            columns["name"] = unused(span.module)
        graph.add_node(columns["name"], kind=span.kind, **columns)
        node_of.update((op.name, columns["name"]) for op in outline.ops(span))
    outputs = [unused("output") for _ in analysis.outputs]
    for name, edge in zip(outputs, analysis.outputs, strict=True):
        graph.add_node(name, kind="output", name=name, **_terminal(edge.tensor))

    for (source, reader), tensors in links(analysis, node_of, outputs).items():
        graph.add_edge(source, reader, **_carried(tensors))
    return graph


def _terminal(tensor: TensorInfo) -> dict[str, Any]:
    return {"shape": tensor.shape, "dtype": tensor.dtype, "output_bytes": tensor.bytes}


def _carried(tensors: Sequence[TensorInfo]) -> dict[str, Any]:
    """As for an op, `shape` and `dtype` are None unless there is one tensor."""
    only = tensors[0] if len(tensors) == 1 else None
    return {"shape": only and only.shape, "dtype": only and only.dtype, "bytes": sum(item.bytes for item in tensors)}
