"""Guesses which unexpected entry of a file is which missing entry of a model."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

Shapes = Mapping[str, tuple[int, ...]]
_MOST_COMPARISONS = 10_000


def likely_renames(unexpected: Shapes, missing: Shapes) -> dict[str, str]:
    """From the file's name to the model's. The shapes are equal, and no other pairing is as good."""
    old, new = dict(unexpected), dict(missing)
    renames: dict[str, str] = {}

    def groups(signature: Callable[[str], Hashable]) -> list[tuple[list[str], list[str]]]:
        found: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, shapes in enumerate((old, new)):
            for name, shape in shapes.items():
                found[shape, signature(name)][side].append(name)
        return [group for group in found.values() if all(group)]

    def accept(before: str, after: str) -> None:
        renames[before] = after
        del old[before], new[after]

    def accept_unique(signature: Callable[[str], Hashable]) -> None:
        for before, after in groups(signature):
            if len(before) == len(after) == 1:
                accept(before[0], after[0])

    for length in range(max((name.count(".") + 1 for name in new), default=0), 1, -1):
        accept_unique(lambda name: tuple(name.split(".")[-length:]))  # noqa: B023  (another prefix)
    accept_unique(lambda name: name.rpartition(".")[0])  # gamma and weight
    accept_unique(lambda name: (_numbers(name), name.rpartition(".")[2]))  # layers.3.attn and blocks.3.self_attn
    comparisons = 0
    for before, after in groups(_numbers):
        comparisons += len(before) * len(after)
        if comparisons <= _MOST_COMPARISONS:
            for pair in _mutually_nearest(before, after):
                accept(*pair)
    accept_unique(lambda name: name.rpartition(".")[2])
    return {name: renames[name] for name in unexpected if name in renames}


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", name))


def _mutually_nearest(before: list[str], after: list[str]) -> list[tuple[str, str]]:
    likeness = {(a, b): difflib.SequenceMatcher(None, a[-120:], b[-120:]).ratio() for a in before for b in after}
    pairs = []
    for a in before:
        b = max(after, key=lambda b: likeness[a, b])
        rivals = [likeness[a, other] for other in after if other != b]
        rivals += [likeness[other, b] for other in before if other != a]
        if likeness[a, b] > max(rivals, default=0.6):
            pairs.append((a, b))
    return pairs


def prefix_change(renames: Mapping[str, str]) -> tuple[str, str] | None:
    """The one prefix, and what takes its place, that explains every rename."""
    changes = set()
    for before, after in renames.items():
        old, new = before.split("."), after.split(".")
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        changes.add((".".join(old), ".".join(new)))
    return changes.pop() if len(changes) == 1 else None
