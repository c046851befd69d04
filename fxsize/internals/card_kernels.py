"""Reaching kernels that a meta tensor does not get."""

from typing import Any

import torch

from fxsize.internals.kernels import plain_torch
from fxsize.internals.private import require

_AUTOGRAD = require("torch._C:DispatchKey").Autograd
_registered_for = require("torch._C:_dispatch_get_registrations_for_dispatch_key")


def autocast_ops(device_type: str) -> list[str]:
    """The operators that the device's autocast handles, in torch and in the libraries imported so far."""
    return _registered_for(f"Autocast{device_type.upper()}")


def run_whole(op: Any, *args: Any) -> Any:
    """Run `op` with its own backward formula. Below autograd, it reaches the dispatch mode in one piece."""
    return op._op_dk(_AUTOGRAD, *args)


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether oneDNN runs this half-precision dtype on the processor at hand."""
    ask = torch.ops.mkldnn
    with plain_torch():
        return ask._is_mkldnn_bf16_supported() if dtype is torch.bfloat16 else ask._is_mkldnn_fp16_supported()
