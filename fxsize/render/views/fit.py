"""What a search for the largest size says: the size, the budget at it, and the sizes that were tried."""

from fxsize.render.document import Document, Heading, Paragraph, Table
from fxsize.render.spreadsheet import csv_bytes
from fxsize.render.views.common import counted, notes_section, settings_section, verdict
from fxsize.results.fit import Fit, Trial
from fxsize.units import format_bytes


def describe(result: Fit) -> Document:
    terms = [f", in multiples of {result.multiple_of:,}"] * (result.multiple_of > 1)
    terms += [f", with {result.headroom * 100:g}% of the card kept free"] * bool(result.headroom)
    answer = f"The largest {result.dimension} on {result.device} is {result.size:,}{''.join(terms)}."
    if result.limited_by == "model":
        answer += " The model sets that limit, and not the card."
    advice = " Ask for headroom, such as 0.1, to get a size with a margin." if result.budget.tight else ""
    trials = [_trial(trial, result) for trial in sorted(result.trials, key=lambda trial: trial.size)]
    budget = result.budget
    return [
        Paragraph(answer, strong=True),
        Paragraph(verdict(budget) + advice),
        Heading(f"{counted(result.budgets_run, 'budget')} ran"),
        Table((result.dimension.capitalize(), "Peak", "Total", "Fits"), trials, "rrrl"),
        *settings_section(result.model_name, result.device, budget.mode, budget.settings),
        *notes_section(result.notes),
    ]


def _trial(trial: Trial, result: Fit) -> tuple[str, ...]:
    if trial.peak_bytes is None or trial.total_bytes is None:
        return f"{trial.size:,}", "", "", "the model fails"
    fits = "yes, the answer" if trial.size == result.size else "yes" if trial.fits else "no"
    return f"{trial.size:,}", format_bytes(trial.peak_bytes), format_bytes(trial.total_bytes), fits


def _csv(result: Fit) -> bytes:
    columns = ("size", "fits", "peak_bytes", "total_bytes")
    return csv_bytes(columns, ([getattr(trial, name) for name in columns] for trial in result.trials))


FORMATS = {".csv": _csv}
