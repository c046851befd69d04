"""Graphviz's DOT language."""

from collections.abc import Iterator, Sequence

from fxsize.render.graphs.diagram import GROUP_FILL, GROUP_LINE, INK, LINE, PEAK, SHADES, Box, Group, diagrams
from fxsize.render.text import width_of
from fxsize.results.analysis import Analysis

_FONT = 'fontname="Helvetica,Arial,sans-serif"'
_BY_KIND = {
    "input": ['style="filled,rounded"'],
    "output": ['style="filled,rounded"'],
    "op": [],
    "folded": ["shape=box3d", 'margin="0.2,0.1"'],
    "stub": ['style="filled,rounded,dashed"', "fontsize=9", f'fontcolor="{LINE}"'],
}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})  # Graphviz reads entities in plain labels too


def dot_text(analysis: Analysis, depth: int | None = None) -> str:
    diagram = next(diagrams(analysis, depth))
    lines = [
        "digraph model {",
        f'  graph [label={_label(diagram.caption)}, labelloc=t, {_FONT}, fontsize=12, fontcolor="{INK}"];',
        '  graph [bgcolor="#ffffff", pad=0.2, ranksep=0.25, nodesep=0.3];',
        f'  node [shape=box, style=filled, color="{LINE}", fontcolor="{INK}", {_FONT}, fontsize=10];',
        '  node [margin="0.14,0.06", height=0.3];',
        f'  edge [color="{LINE}", arrowsize=0.6];',
        *_statements(diagram.members, "  "),
        *(f"  {source} -> {reader};" for source, reader in diagram.arrows),
        "}",
    ]
    return "\n".join(lines) + "\n"


def _statements(members: Sequence[Box | Group], indent: str) -> Iterator[str]:
    for member in members:
        if isinstance(member, Group):
            style = f'style="filled,rounded", fillcolor="{GROUP_FILL}", color="{GROUP_LINE}"'
            yield f"{indent}subgraph cluster_{member.id} {{"
            yield f"{indent}  graph [label={_group_label(member)}, labeljust=l, fontsize=10, {style}];"
            yield from _statements(member.members, indent + "  ")
            yield f"{indent}}}"
        else:
            attributes = [
                f"label={_label(member.lines)}",
                f'fillcolor="{SHADES[member.shade]}"',
                *_BY_KIND[member.kind],
            ]
            if member.live_at_peak:
                attributes += [f'color="{PEAK}"', "penwidth=3"]
            yield f"{indent}{member.id} [{', '.join(attributes)}];"


def _label(lines: Sequence[str]) -> str:
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in lines) + '"'


def _group_label(group: Group) -> str:
    """Graphviz routes arrows through a cluster's label. Blanks keep the words left of the middle, where they enter."""
    lines = [line + " " * (2 * width_of(line) + 8) for line in (group.name, group.type) if line]
    return '"' + "".join(line.translate(_ESCAPES) + "\\l" for line in lines) + '"'
