"""`--loss cross-entropy`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional

from fxsize.errors import OptionError


def cross_entropy(output: Any) -> torch.Tensor:
    """Against made-up class indices, summed over the main and the auxiliary outputs.

    Classes lie along the last dimension of (batch, tokens, classes), and along the second of any other shape.
    """
    losses = [_of_logits(logits) for logits in _logits(output)]
    if not losses:
        raise OptionError(
            "--loss cross-entropy needs scores of shape (batch, classes, ...), and the output has none. "
            "Give your own loss as FILE:NAME."
        )
    return sum(losses[1:], losses[0])


def _logits(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        if output.is_floating_point() and output.dim() >= 2:
            yield output
    elif isinstance(output, Mapping) and "logits" in output:
        yield from _logits(output["logits"])
    elif isinstance(output, Mapping | list | tuple):
        for member in output.values() if isinstance(output, Mapping) else output:
            yield from _logits(member)
    elif hasattr(output, "logits"):
        yield from _logits(output.logits)


def _of_logits(logits: torch.Tensor) -> torch.Tensor:
    logits = logits.flatten(0, 1) if logits.dim() == 3 else logits
    classes = torch.zeros((logits.shape[0], *logits.shape[2:]), dtype=torch.int64, device=logits.device)
    return functional.cross_entropy(logits, classes)
