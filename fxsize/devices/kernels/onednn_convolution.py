"""The copies that oneDNN's convolution takes on an x86 CPU, to bring each tensor into a layout of its own.

Source: native/mkldnn/Conv.cpp, and the allocations of real runs. Only the regular case has a rule.
"""

from typing import Any

import torch

from fxsize.devices.rules import Call, Device, Scratch, scratch
from fxsize.internals.cpu_backends import convolution_runs_on_onednn

_CHANNEL_BLOCK = 16
_LARGEST_KERNEL = 3


def _is_reordered(call: Call) -> bool:
    input, weight = call.input, call.weight
    is_regular = (
        input.dim() == 4
        and input.dtype is torch.float32
        and call.groups == 1
        and not call.transposed
        and max(call.dilation) == 1
        and max(call.padding) < min(weight.shape[2:]) <= max(weight.shape[2:]) <= _LARGEST_KERNEL
        and weight.size(0) % _CHANNEL_BLOCK == weight.size(1) % _CHANNEL_BLOCK == 0
    )
    return is_regular and convolution_runs_on_onednn(input, weight, call.stride, call.padding)


@scratch("cpu", "aten::convolution")
def forward(device: Device, call: Call) -> Any:
    if not _is_reordered(call):
        return NotImplemented
    return Scratch(before=[(call.input.nbytes, call.weight.nbytes, call.result.nbytes)], after=[call.result.nbytes])


@scratch("cpu", "aten::convolution_backward")
def backward(device: Device, call: Call) -> Any:
    if not _is_reordered(call):
        return NotImplemented
    gradient, input, weight = call.grad_output.nbytes, call.input.nbytes, call.weight.nbytes
    for_input, for_weight, _ = call.output_mask
    dense_copy = [] if call.grad_output.is_contiguous() else [gradient]
    return Scratch(
        before=[*dense_copy, *([(gradient, weight, input)] if for_input else [])],
        after=[(gradient, input), (weight,)] if for_weight else [],
    )
