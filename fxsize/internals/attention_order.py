"""The order in which torch tries its attention back ends."""

import torch
from torch.nn.attention import SDPBackend

from fxsize.internals.private import require

_priority_order = require("torch._C:_get_sdp_priority_order")

USUAL_ORDER = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION)
CUDNN_FIRST = (USUAL_ORDER[-1], *USUAL_ORDER[:-1])
_BY_NUMBER = {backend.value: backend for backend in USUAL_ORDER}


def requested_order() -> tuple[SDPBackend, ...] | None:
    """The order set by `sdpa_kernel(..., set_priority=True)`, if any."""
    order = tuple(_BY_NUMBER[number] for number in _priority_order() if number in _BY_NUMBER)
    # Real attention on this machine's own Hopper or Blackwell card leaves its order behind.
    return None if order == USUAL_ORDER or (order == CUDNN_FIRST and torch.cuda.is_initialized()) else order
