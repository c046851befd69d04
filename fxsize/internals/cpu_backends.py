"""Asking the installed torch which kernel this machine's CPU would run."""

from collections.abc import Sequence

import torch

from fxsize.internals.kernels import plain_torch
from fxsize.internals.private import require, suggest_memory_format

_select_backend = require("torch._C:_select_conv_backend")
_ONEDNN = require("torch._C:_ConvBackend").Mkldnn


def convolution_runs_on_onednn(
    input: torch.Tensor, weight: torch.Tensor, stride: Sequence[int], padding: Sequence[int]
) -> bool:
    """For a plain 2-d convolution: whether it runs on oneDNN's x86 kernels, from the channels-first layout."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    if any(suggest_memory_format(tensor) != torch.contiguous_format for tensor in (input, weight)):
        return False
    with plain_torch():
        hollow = [torch.empty((), dtype=one.dtype, device="cpu").expand(one.shape) for one in (input, weight)]
        return _select_backend(*hollow, None, list(stride), list(padding), [1, 1], False, [0, 0], 1) == _ONEDNN
