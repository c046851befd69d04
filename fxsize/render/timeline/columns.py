"""Placing a timeline's points from left to right, and thinning them to what can be seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from math import sqrt

from fxsize.render.timeline.chart import Chart

_NARROWEST_PHASE = 0.28  # of the widest: room for a short name


@dataclass(frozen=True)
class Band:
    """One phase of one step. `left` and `right` run from 0 to 1."""

    step: int
    phase: str
    left: float
    right: float


@dataclass(frozen=True)
class Column:
    """The points from `first` up to `stop`, drawn as the highest of them, `shown`."""

    first: int
    stop: int
    shown: int
    reserved_bytes: int
    left: float
    right: float


@dataclass(frozen=True)
class Columns:
    bands: Sequence[Band]
    columns: Sequence[Column]

    def middle_of(self, index: int | None) -> float | None:
        """Where the point `index` is drawn, if it is in view."""
        if index is None:
            return None
        return next(((c.left + c.right) / 2 for c in self.columns if c.first <= index < c.stop), None)


def thin(chart: Chart, window: range, resolution: int) -> Columns:
    """At most `resolution` + 1 columns for the points in `window`. None is lower than a point that it covers."""
    points = chart.points
    bands, edges = _place(chart, window)
    columns = []
    for start, end in pairwise(_cuts(edges, 1 / resolution)):
        covered = window[start:end]
        shown = max(covered, key=lambda i: (points[i].allocated_bytes, i == chart.peak_index))
        reserved = max(points[i].reserved_bytes for i in covered)
        columns.append(Column(covered.start, covered.stop, shown, reserved, edges[start], edges[end]))
    return Columns(bands, columns)


def _cuts(edges: Sequence[float], width: float) -> list[int]:
    """Which edges to keep, so that they lie at least `width` apart."""
    cuts, last = [0], len(edges) - 1
    for edge in range(1, last + 1):
        if edges[edge] - edges[cuts[-1]] >= width:
            cuts.append(edge)
        elif edge == last or edges[edge + 1] - edges[edge] >= width:
            # A sliver joins the column before it. In the wide one that follows, its height would be stretched.
            cuts[max(len(cuts) - 1, 1) :] = [edge]
    return cuts


def _place(chart: Chart, window: range) -> tuple[list[Band], list[float]]:
    """The bands, and the edges between points.

    A phase is as wide as the square root of its number of ops. In proportion, a loss or a fused optimizer step,
    which is a handful of ops among thousands and often holds the peak, would be thinner than a pixel.
    """
    phases = groupby(window, key=lambda index: (chart.points[index].step, chart.points[index].phase))
    counts = [(step, phase, sum(1 for _ in indices)) for (step, phase), indices in phases]
    floor = _NARROWEST_PHASE * sqrt(max((count for _, _, count in counts), default=0))
    total = sum(max(sqrt(count), floor) for _, _, count in counts)
    bands, edges = [], [0.0]
    for step, phase, count in counts:
        left, width = edges[-1], max(sqrt(count), floor) / total
        edges.extend(left + width * (n + 1) / count for n in range(count))
        bands.append(Band(step, phase, left, edges[-1]))
    return bands, edges
