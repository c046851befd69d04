"""GraphML, for networkx, Gephi, yEd and Cytoscape."""

import io
from collections.abc import Mapping
from typing import Any

import networkx

from fxsize.render.graphs.digraph import to_networkx
from fxsize.render.text import storable
from fxsize.render.views.common import format_shape
from fxsize.results.analysis import Analysis


def graphml_bytes(analysis: Analysis, depth: int | None = None) -> bytes:
    """It is data, not a drawing, so it has every op and edge unless `depth` is given."""
    graph = to_networkx(analysis, depth=depth)
    plain: networkx.DiGraph = networkx.DiGraph(model_name=storable(analysis.model_name))
    for node, attributes in graph.nodes(data=True):
        plain.add_node(storable(node), label=storable(node), **_scalars(attributes))
    for source, reader, attributes in graph.edges(data=True):
        plain.add_edge(storable(source), storable(reader), **_scalars(attributes))
    file = io.BytesIO()
    networkx.write_graphml_xml(plain, file)
    return file.getvalue()


def _scalars(attributes: Mapping[str, Any]) -> dict[str, str | int]:
    """GraphML has neither null nor lists."""
    return {
        name: format_shape(value) if isinstance(value, tuple) else storable(value) if isinstance(value, str) else value
        for name, value in attributes.items()
        if value is not None
    }
