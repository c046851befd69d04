"""Memory over time, as a picture. The report shows the same drawing."""

from fxsize.render.timeline.chart import budget_chart
from fxsize.render.timeline.drawing import draw_picture
from fxsize.render.timeline.raster import to_png
from fxsize.render.timeline.svg import to_svg
from fxsize.results.budget import Budget


def timeline_svg(budget: Budget) -> str:
    return to_svg(draw_picture(budget_chart(budget))) + "\n"


def timeline_png(budget: Budget) -> bytes:
    return to_png(draw_picture(budget_chart(budget)))
