"""What a generation budget says: the verdict, then prefill and decoding side by side."""

from fxsize.render.document import Document, Heading, Paragraph, Table
from fxsize.render.views.budget import device_memory
from fxsize.render.views.common import counted, label, notes_section, settings_section, verdict
from fxsize.results.generation import GenerationBudget
from fxsize.units import format_bytes


def describe(result: GenerationBudget) -> Document:
    budget = result.budget
    return [
        Paragraph(verdict(budget), strong=True),
        *([] if result.device == "cpu" else [device_memory(budget)]),
        Heading("At each stage's peak"),
        _stages(result),
        *([Paragraph(_cache(result))] if result.kv_cache_bytes else []),
        *settings_section(result.model_name, result.device, budget.mode, budget.settings),
        *notes_section(result.notes),
    ]


def _stages(result: GenerationBudget) -> Table:
    named = {"Prefill": result.prefill, "Decoding": result.decoding}
    stages = {name: stage for name, stage in named.items() if stage is not None}
    rows = [
        (label(category), *(format_bytes(stage.breakdown.get(category, 0)) for stage in stages.values()))
        for category in result.budget.breakdown
        if any(stage.breakdown.get(category) for stage in stages.values())
    ]
    rows.append(("Peak", *(format_bytes(stage.peak_bytes) for stage in stages.values())))
    return Table(("", *stages), rows, "l" + "r" * len(stages))


def _cache(result: GenerationBudget) -> str:
    first, last = format_bytes(result.prefill.kv_cache_bytes), format_bytes(result.kv_cache_bytes)
    later = f", and {last} after {counted(result.new_tokens, 'new token')}" if result.decoding else ""
    return f"The key/value cache holds {first} after the prompt{later}."
