"""What an analysis says about itself."""

import linecache
import re
from collections.abc import Iterator

import torch

from fxsize.cards.target import Target
from fxsize.errors import ModelError
from fxsize.graph.concrete import Obstacle
from fxsize.graph.rows import Rows
from fxsize.graph.weights import WeightCounts
from fxsize.results.base import Note
from fxsize.units import format_bytes

# Operators that multiply matrices: grouped, sparse and quantized ones, and a few more that have no formula.
_PRODUCT = re.compile(
    r"\w*mm|(add)?mv|_trilinear|(q?linear|matmul|(deform_)?conv(\dd|_)|quantized_(lstm|gru)|flex_attention)\w*"
)

CPU_KERNELS = Note(
    "kernels-of-cpu",
    "Kernels are those of the CPU. A card saves other tensors for backward, in attention and dropout above all: "
    "budget(..., device=...).analysis has a card's.",
)


def cuda_kernels(reason: str) -> Note:
    return Note("kernels-of-card", f"Kernels and autocast are those of CUDA on an A100, because {reason}.")


def target_kernels(target: Target) -> Note:
    if target.type == "cpu":
        return CPU_KERNELS
    return Note("kernels-of-card", f"Kernels and autocast are those of the budget's device, {target.name}.")


def ran_for_real(device: torch.device) -> Note:
    return Note("ran-for-real", f"A copy of the model ran on real tensors on {device}, with that device's kernels.")


def concrete_tracer(obstacle: Obstacle) -> Note:
    return Note(
        "concrete-tracer",
        f"The graph records one run, and holds for these inputs. Symbolic tracing was not used: {obstacle.reason}.",
        obstacle.location,
    )


def symbolic_failure(obstacle: Obstacle) -> ModelError:
    lines = [f"Symbolic tracing cannot follow this model: {obstacle.reason}."]
    if obstacle.location:
        path, _, number = obstacle.location.rpartition(":")
        lines.append(f"  line:    {obstacle.location}: {linecache.getline(path, int(number)).strip()}".rstrip(": "))
    lines.append('Use tracer="auto" or tracer="concrete", which record a run of the forward pass.')
    return ModelError("\n".join(lines))


def about_weights(weights: WeightCounts) -> Iterator[Note]:
    if weights.other_bytes:
        yield Note(
            "other-weights",
            f"{format_bytes(weights.other_bytes)} of weights are neither parameters nor buffers: they are plain "
            "attributes, layers in plain containers, or packed. No parameter count includes them.",
        )
    if weights.unsized:
        yield Note(
            "lazy-never-called",
            f"{weights.unsized} lazy parameters are in layers that never ran, so they have no size and are left out.",
        )


def about_flops(rows: Rows) -> Iterator[Note]:
    """An op that only makes views does no arithmetic, and is not named."""
    uncounted = [(op.target, ran) for op, ran in zip(rows.ops, rows.operators, strict=True) if op.flops is None and ran]
    kinds = {target for target, _ in uncounted}
    if kinds:
        yield Note(
            "no-flop-formula",
            "FLOPs are those of matrix products, convolutions and attention. Torch has no formula for these kinds of "
            f"op, which are left out: {', '.join(sorted(kinds, key=str.lower))}.",
        )
    if products := {target for target, ran in uncounted if any(map(_PRODUCT.fullmatch, ran))}:
        yield Note(
            "flops-too-low",
            f"The total leaves out products that may be much of the work: {', '.join(sorted(products))}. "
            "torch.utils.flop_counter.register_flop_formula gives an operator a formula.",
        )
