"""Printing an analysis as the flags of the op table ask."""

import argparse

from fxsize.errors import unknown_name
from fxsize.render.op_table import COLUMNS, SORT_KEYS
from fxsize.render.show import document_text
from fxsize.render.views.analysis import describe
from fxsize.results.analysis import Analysis

_OPTIONS = ("depth", "columns", "sort", "min_bytes", "top")


def check_table_flags(options: argparse.Namespace) -> None:
    """Refuse a wrong name before the work is done."""
    for column in options.columns or ():
        if column not in COLUMNS:
            raise unknown_name("column", column, COLUMNS)
    if options.sort and options.sort not in SORT_KEYS:
        raise unknown_name("column to sort by", options.sort, SORT_KEYS)


def asks_for_table(options: argparse.Namespace) -> bool:
    return any((options.columns, options.sort, options.min_bytes, options.top, options.format))


def analysis_text(analysis: Analysis, options: argparse.Namespace) -> str:
    table = {name: getattr(options, name) for name in _OPTIONS}
    if options.format:
        return analysis.table(format=options.format, **table)
    return document_text(describe(analysis, **table))
