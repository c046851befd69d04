"""The fused inference path of torch's attention modules, which meta tensors never take."""

from collections.abc import Iterable

import torch
from torch import nn

from fxsize.devices.rules import Device


def note_fast_path(modules: Iterable[nn.Module], device: Device) -> None:
    """Source: the conditions in MultiheadAttention.forward and TransformerEncoderLayer.forward."""
    is_eligible = (
        isinstance(module, nn.MultiheadAttention) and module.batch_first and not module.training for module in modules
    )
    if torch.backends.mha.get_fastpath_enabled() and any(is_eligible):
        device.note(
            "fast-path-not-modelled",
            "In eval mode without gradients or autocast, torch's attention layers take a fused path that is not "
            "modelled. It drops padding, and may hold batch × heads × length² scores. The figures are for "
            "torch.backends.mha.set_fastpath_enabled(False).",
        )
