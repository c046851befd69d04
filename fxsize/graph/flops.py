"""FLOPs of one operator, by the formulas of torch.utils.flop_counter.

A few fused kernels have no formula there. On meta tensors torch expresses them through matrix products, which it does
count, so they are given that same count here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from fxsize.internals.ops import Operator
from fxsize.internals.tracing import packet_of

_Formula = Callable[[dict[str, Any]], int]


def attention_flop(call: dict[str, Any]) -> int:
    """Scores, then their product with the values. Torch's formula refuses grouped heads in some releases."""
    query, key, value = call["query"], call["key"], call["value"]
    return 2 * query.shape[:-1].numel() * key.size(-2) * (query.size(-1) + value.size(-1))


def _recurrent_flop(input: torch.Tensor, weights: Sequence[torch.Tensor]) -> int:
    """Every matrix multiplies one vector for each token."""
    return 2 * input.shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.dim() == 2)


def onednn_rnn_flop(call: dict[str, Any]) -> int:
    return _recurrent_flop(call["input"], (call["weight0"], call["weight1"]))


def cudnn_rnn_flop(call: dict[str, Any]) -> int:
    return _recurrent_flop(call["input"], call["weight"])


_FUSED: dict[str, _Formula] = {
    "aten::_scaled_dot_product_flash_attention_for_cpu": attention_flop,
    "aten::_scaled_dot_product_flash_attention": attention_flop,
    "aten::_scaled_dot_product_efficient_attention": attention_flop,
    "aten::_scaled_dot_product_cudnn_attention": attention_flop,
    "aten::mkldnn_rnn_layer": onednn_rnn_flop,
    "aten::_cudnn_rnn": cudnn_rnn_flop,
}


def count_flops(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int | None:
    """None where there is no formula."""
    if op.family in _FUSED:
        return _FUSED[op.family](op.bind(args, kwargs))
    formula = flop_registry.get(packet_of(op.overload))
    return None if formula is None else int(formula(*args, **kwargs, out_val=result))
