"""A drawing as plain shapes, in pixels from the top left, so that SVG and PNG show the same thing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Point = tuple[float, float]

# A shape's paint is one of these roles or a "#rrggbb". The report restyles the roles in dark mode.
ROLE_COLORS = {"paper": "#ffffff", "ink": "#1b1f27", "muted": "#596272", "grid": "#dfe3ea", "band": "#f1f3f7"}


@dataclass(frozen=True)
class Area:
    points: Sequence[Point]
    paint: str


@dataclass(frozen=True)
class Line:
    points: Sequence[Point]
    paint: str
    width: float = 1
    dashed: bool = False


@dataclass(frozen=True)
class Label:
    """`y` is the baseline. `text` is printable."""

    x: float
    y: float
    text: str
    paint: str = "ink"
    size: float = 12
    anchor: Literal["start", "middle", "end"] = "start"
    bold: bool = False


Shape = Area | Line | Label


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    description: str
    shapes: Sequence[Shape]


def box(left: float, top: float, right: float, bottom: float, paint: str) -> Area:
    return Area([(left, top), (right, top), (right, bottom), (left, bottom)], paint)


def color_of(shape: Shape) -> str:
    return ROLE_COLORS.get(shape.paint, shape.paint)
