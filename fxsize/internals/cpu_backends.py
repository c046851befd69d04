"""Asking the installed torch which kernel this machine's CPU would run."""

from collections.abc import Sequence
from typing import Literal

import torch

from fxsize.internals.kernels import plain_torch
from fxsize.internals.private import require, suggest_memory_format

_select_backend = require("torch._C:_select_conv_backend")
_Backend = require("torch._C:_ConvBackend")


def convolution_backend(
    input: torch.Tensor, weight: torch.Tensor, stride: Sequence[int], padding: Sequence[int]
) -> Literal["onednn", "columns"] | None:
    """What runs a plain channels-first 2-d convolution: oneDNN's x86 kernels, or torch's own. None for any other."""
    if any(suggest_memory_format(tensor) != torch.contiguous_format for tensor in (input, weight)):
        return None
    with plain_torch():
        hollow = [torch.empty((), dtype=one.dtype, device="cpu").expand(one.shape) for one in (input, weight)]
        backend = _select_backend(*hollow, None, list(stride), list(padding), [1, 1], False, [0, 0], 1)
    if backend == _Backend.Mkldnn and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return "onednn"
    return "columns" if backend == _Backend.Slow2d else None
