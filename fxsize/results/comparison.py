"""The result of `compare`: other tools' figures, and the way from torchsummary's to a budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from fxsize.results.base import Note, Result
from fxsize.results.budget import Budget


@dataclass(frozen=True)
class Estimate:
    """One tool's figures. `input_bytes`, `pass_bytes` and `param_bytes` sum to `total_bytes`."""

    params: int  # those that `param_bytes` counts
    input_bytes: int
    pass_bytes: int  # torchsummary's "Forward/backward pass size", and what each other tool has in its place
    param_bytes: int
    total_bytes: int
    arithmetic: Mapping[str, str]  # how each of the three parts comes about, by its name
    crash: str | None = None  # why the real tool would crash; the figures are then what its rules give


@dataclass(frozen=True)
class BridgeLine:
    """One difference between torchsummary's total and the peak. `code` is stable; `bytes` is negative for a surplus."""

    code: str
    bytes: int
    description: str


@dataclass(frozen=True)
class MissedOp:
    """A kind of op that gets no row from forward hooks."""

    target: str
    calls: int
    allocated_bytes: int


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """`torchsummary.total_bytes` and the lines of `bridge` sum to `budget.peak_bytes`."""

    kind: ClassVar[str] = "comparison"

    model_name: str
    fxsize: Estimate  # the budget's peak, in the same three parts
    torchsummary: Estimate
    torchinfo: Estimate
    hand_recipe: Estimate
    bridge: tuple[BridgeLine, ...]  # lines of zero bytes are left out
    missed_ops: tuple[MissedOp, ...]  # in the order of their first calls
    budget: Budget
    notes: tuple[Note, ...]  # the budget's too
