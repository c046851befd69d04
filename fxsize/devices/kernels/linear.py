"""Linear layers on strided inputs."""

from typing import Any

import torch

from fxsize.devices.rules import Device, choice


@choice("any", "aten::linear")
def add_bias_in_place(device: Device, input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
    """Where the product cannot take the bias, a real run adds it in place; meta copies. Source: native/Linear.cpp."""
    if bias is None or input.dim() <= 2 or type(input) is not torch.Tensor or input.is_contiguous():
        return NotImplemented
    return torch.matmul(input, weight.t()).add_(bias)
