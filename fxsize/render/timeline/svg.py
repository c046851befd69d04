"""A drawing as SVG."""

from html import escape

from fxsize.render.timeline.shapes import ROLE_COLORS, Area, Drawing, Label, Shape, color_of


def to_svg(drawing: Drawing) -> str:
    width, height = drawing.width, drawing.height
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" aria-label="{escape(drawing.description)}" '
        'font-family="system-ui, Helvetica, Arial, sans-serif" stroke-linejoin="round">'
    )
    return "\n".join([opening, *map(_element, drawing.shapes), "</svg>"])


def _element(shape: Shape) -> str:
    role = f' class="{shape.paint}"' if shape.paint in ROLE_COLORS else ""
    color = color_of(shape)
    if isinstance(shape, Label):
        weight = ' font-weight="600"' if shape.bold else ""
        return (
            f'<text{role} x="{shape.x:.1f}" y="{shape.y:.1f}" fill="{color}" font-size="{shape.size:g}" '
            f'text-anchor="{shape.anchor}"{weight}>{escape(shape.text)}</text>'
        )
    points = " ".join(f"{round(x, 1):g},{round(y, 1):g}" for x, y in shape.points)
    if isinstance(shape, Area):
        return f'<polygon{role} fill="{color}" points="{points}"/>'
    dashes = ' stroke-dasharray="6 6"' if shape.dashed else ""
    return f'<polyline{role} fill="none" stroke="{color}" stroke-width="{shape.width:g}"{dashes} points="{points}"/>'
