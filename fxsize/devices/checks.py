"""Faults that real kernels refuse and meta kernels let through."""

from collections.abc import Iterable

import torch

from fxsize.internals.ops import Operator

_ONE_DTYPE = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution"})


def check_operands(op: Operator, operands: Iterable[torch.Tensor]) -> None:
    if op.name in _ONE_DTYPE and "dtype" not in op.full_name:
        dtypes = list(dict.fromkeys(operand.dtype for operand in operands))
        if len(dtypes) > 1:
            raise RuntimeError(f"the operands must have one dtype, but they have {dtypes[0]} and {dtypes[1]}")
