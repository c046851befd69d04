"""The tensors that pass between the leaves of a folded outline."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from fxsize.results.analysis import Analysis, Edge, TensorInfo

Node = TypeVar("Node", bound=Hashable)


def links(
    analysis: Analysis, node_of: Mapping[str, Node], output_nodes: Sequence[Node]
) -> dict[tuple[Node, Node], list[TensorInfo]]:
    """The tensors from each node to each other one.

    `node_of` gives the node that holds each input and op, and `output_nodes` the node for each of the model's outputs.
    """
    made: dict[str, Sequence[TensorInfo]] = {op.name: op.outputs for op in analysis.ops}
    readers = itertools.chain(
        ((node_of[op.name], op.inputs) for op in analysis.ops),
        ((node, (edge,)) for node, edge in zip(output_nodes, analysis.outputs, strict=True)),
    )

    crossing: dict[tuple[Node, Node], Counter[Edge]] = defaultdict(Counter)
    for reader, edges in readers:
        if entering := [edge for edge in edges if node_of.get(edge.source, reader) != reader]:
            for edge, reads in Counter(entering).items():
                # x + x reads one tensor twice, while cat(chunk(x)) reads several that look alike.
                tensors = min(reads, made.get(edge.source, ()).count(edge.tensor) or 1) if reads > 1 else 1
                seen = crossing[node_of[edge.source], reader]
                seen[edge] = max(seen[edge], tensors)
    return {pair: [edge.tensor for edge in edges.elements()] for pair, edges in crossing.items()}
