"""The global random generators of torch, Python and NumPy, as plain data and back."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from fxsize.checkpoints.contents import joined
from fxsize.checkpoints.stored import members_of

_TORCH_STATE_BYTES = 5056
_PYTHON_STATE_LENGTH = 625


def capture(on_mps: bool = False) -> dict[str, Any]:
    """No number is drawn, and no device or library that the process has not used is started."""
    state: dict[str, Any] = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if "numpy" in sys.modules and sys.modules["numpy"] is not None:
        of_numpy = sys.modules["numpy"].random.get_state(legacy=False)
        if of_numpy["bit_generator"] == "MT19937":
            key, position = of_numpy["state"]["key"].tolist(), int(of_numpy["state"]["pos"])
            state["numpy"] = ("MT19937", key, position, int(of_numpy["has_gauss"]), float(of_numpy["gauss"]))
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()
    if on_mps:
        state["mps"] = torch.mps.get_rng_state()
    return state


def recognize(saved: dict[str, Any]) -> dict[str, Any]:
    """The states in `saved`, laid out as `capture` does, whatever keys the script that wrote them chose."""
    state: dict[str, Any] = {}
    for key, value in _candidates("", saved, 0):
        if isinstance(value, torch.Tensor):
            if value.numel() == _TORCH_STATE_BYTES:
                state.setdefault("torch", value)
            elif "mps" in key.lower():
                state.setdefault("mps", value)
            elif "cuda" in key.lower() or "gpu" in key.lower():
                state.setdefault("cuda", []).append(value)
        elif isinstance(value[0], str):
            state.setdefault("numpy", tuple(value))
        else:
            state.setdefault("python", (value[0], tuple(value[1]), value[2]))
    return state


def _candidates(key: str, value: object, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        if value.dtype == torch.uint8:
            yield key, value
    elif isinstance(value, list | tuple) and (_is_python(value) or _is_numpy(value)):
        yield key, value
    elif depth < 4:
        for name, member in list(members_of(value).items())[:64]:
            yield from _candidates(joined(key, name), member, depth + 1)


def _is_python(value: Any) -> bool:
    return len(value) == 3 and isinstance(value[1], list | tuple) and len(value[1]) == _PYTHON_STATE_LENGTH


def _is_numpy(value: Any) -> bool:
    return len(value) == 5 and isinstance(value[0], str) and value[0] == "MT19937"


def restore(state: dict[str, Any]) -> list[str]:
    """Set every generator that exists here. Returns the names of the others."""
    absent = []
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        with contextlib.suppress(ImportError):  # then nothing here draws from it
            import numpy

            numpy.random.set_state(state["numpy"])
    devices = torch.cuda.device_count() if state.get("cuda") else 0
    for index, of_device in enumerate(state.get("cuda", ())):
        if index < devices:
            torch.cuda.set_rng_state(of_device, index)
        else:
            absent.append(f"cuda:{index}")
    if "mps" in state:
        if torch.backends.mps.is_available():
            torch.mps.set_rng_state(state["mps"])
        else:
            absent.append("mps")
    return absent
