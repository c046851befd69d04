"""What `load_checkpoint` did."""

from fxsize.render.document import Document, Paragraph
from fxsize.render.views.checkpoint_report import faults_in_words, faults_section
from fxsize.render.views.common import notes_section
from fxsize.results.checkpoint import LoadResult

_PARTS = {"scaler": "gradient scaler", "rng": "random state"}


def describe(result: LoadResult) -> Document:
    source = f"{result.key!r} in {result.path}" if result.key else result.path
    sentences = [f"Loaded {len(result.loaded):,} {'entry' if len(result.loaded) == 1 else 'entries'} from {source}."]
    if faults := faults_in_words(result):
        sentences.append(f"Skipped {faults}.")
    if result.restored:
        sentences.append(f"Restored: {', '.join(_PARTS.get(part, part) for part in result.restored)}.")
    if isinstance(result.epoch, int | float | str):
        sentences.append(f"Epoch {result.epoch}.")
    headline = Paragraph(" ".join(sentences), strong=True)
    return [headline, *faults_section(result), *notes_section(result.notes, "Notes")]
