"""Products of a sparse and a dense matrix."""

from typing import Any

from fxsize.devices.rules import Call, Device, outputs


@outputs("any", "aten::_sparse_addmm")
def sparse_addmm(device: Device, call: Call) -> Any:
    """A dense result, for which there is no meta kernel. Source: native/sparse/SparseTensorMath.cpp."""
    if call.mat2.is_sparse or call.mat1.size(1) != call.mat2.size(0):
        return NotImplemented
    return call.mat2.new_empty((call.mat1.size(0), call.mat2.size(1)))
