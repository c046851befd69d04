"""GraphML, for networkx, Gephi, yEd and Cytoscape.

networkx's own writer builds an XML element for every value, and its time grew faster than the graph did.
"""

import html
from collections.abc import Mapping
from typing import Any

from fxsize.render.graphs.digraph import to_networkx
from fxsize.render.text import storable
from fxsize.render.views.common import format_shape
from fxsize.results.analysis import Analysis

_TYPES = {bool: "boolean", int: "long"}


def graphml_text(analysis: Analysis, depth: int | None = None) -> str:
    """It is data, not a drawing, so it has every op and edge unless `depth` is given."""
    graph = to_networkx(analysis, depth=depth)
    keys: dict[tuple[str, str], str] = {}

    def data(scope: str, attributes: Mapping[str, Any]) -> str:
        elements = []
        for name, value in attributes.items():
            if value is not None:  # GraphML has no null
                keys[scope, name] = _TYPES.get(type(value), "string")
                elements.append(f'<data key="{scope}_{name}">{_text(value)}</data>')
        return "".join(elements)

    body = [f"    {data('graph', {'model_name': analysis.model_name})}"]
    for node, attributes in graph.nodes(data=True):
        body.append(f'    <node id="{_text(node)}">{data("node", {"label": node, **attributes})}</node>')
    for source, reader, attributes in graph.edges(data=True):
        body.append(f'    <edge source="{_text(source)}" target="{_text(reader)}">{data("edge", attributes)}</edge>')
    lines = [
        '<?xml version="1.0" encoding="UTF-8"?>',
        '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">',
        *(
            f'  <key id="{scope}_{name}" for="{scope}" attr.name="{name}" attr.type="{kind}"/>'
            for (scope, name), kind in keys.items()
        ),
        '  <graph edgedefault="directed">',
        *body,
        "  </graph>",
        "</graphml>",
    ]
    return "\n".join(lines) + "\n"


def _text(value: str | int | tuple[int, ...]) -> str:
    if isinstance(value, str):
        # In an attribute, XML would read a plain newline or tab as a space.
        return html.escape(storable(value)).replace("\n", "&#10;").replace("\t", "&#9;")
    return format_shape(value) if isinstance(value, tuple) else str(value).lower()
