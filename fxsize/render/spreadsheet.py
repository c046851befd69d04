"""CSV in which a name stays text, in a spreadsheet as in a program."""

import csv
import io
from collections.abc import Iterable, Sequence

from fxsize.render.outline import Outline
from fxsize.render.text import storable
from fxsize.render.views.common import format_shape
from fxsize.results.analysis import Analysis
from fxsize.results.budget import Budget

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # some locales also take the full-width forms
_OP_COLUMNS = (
    *("name", "module", "target", "call", "input_shape", "shape", "dtype", "kernel_size", "output_bytes"),
    *("allocated_bytes", "live_bytes", "live_at_peak", "params", "trainable_params", "flops", "location"),
)

Cell = str | int | float | bool | None


def csv_bytes(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> bytes:
    """Text that would start a formula gets a leading apostrophe. Numbers are left alone, negative ones too."""
    file = io.StringIO(newline="")
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_as_text, headers))
    writer.writerows([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    text = file.getvalue()
    # Excel needs a byte order mark to read UTF-8, and some programs trip over one, so it is there only where needed.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def _as_text(cell: str) -> str:
    text = storable(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def ops_csv(analysis: Analysis, depth: int | None = None) -> bytes:
    """One row for each op, or each closed module. Several tensors in one cell are separated by spaces."""
    outline = Outline(analysis)
    rows = []
    for span in outline.fold(depth).leaves():
        totals = outline.totals(span)
        columns = outline.columns(span, totals) | {
            "input_shape": " ".join(format_shape(tensor.shape) for tensor in totals.inputs),
            "shape": " ".join(format_shape(tensor.shape) for tensor in totals.outputs),
            "dtype": " ".join(tensor.dtype for tensor in totals.outputs),
            "kernel_size": format_shape(totals.kernel_size) if totals.kernel_size else None,
        }
        rows.append([span.start, *(columns[name] for name in _OP_COLUMNS)])
    return csv_bytes(["index", *_OP_COLUMNS], rows)


def timeline_csv(budget: Budget) -> bytes:
    timeline = budget.timeline
    categories = dict.fromkeys([*budget.breakdown, *(category for point in timeline for category in point.breakdown)])
    columns = ("step", "phase", "module", "op", "allocated_bytes", "reserved_bytes")
    rows = (
        [index, *(getattr(point, name) for name in columns), *(point.breakdown.get(name, 0) for name in categories)]
        for index, point in enumerate(timeline)
    )
    return csv_bytes(["index", *columns, *categories], rows)
