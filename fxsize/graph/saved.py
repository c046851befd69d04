"""What autograd saves for the backward pass."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fxsize.graph.operators import OperatorWatch, Work
from fxsize.graph.rows import storages_of
from fxsize.internals.patches import patched
from fxsize.internals.private import without_function_modes
from fxsize.internals.tracing import without_pack_hook


class _Saved:
    """Autograd owns these, so one lives for as long as a backward pass could need its tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


class SavedTensors:
    def __init__(self, watch: OperatorWatch) -> None:
        self._watch = watch
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()

    def pack(self, tensor: torch.Tensor) -> _Saved:
        work, self._watch.work = self._watch.work, Work()  # this detach is no op of the model
        try:
            with without_function_modes():
                saved = _Saved(tensor.detach())  # an output that held its own node would never be freed
        finally:
            self._watch.work = work
        self._saved.add(saved)
        return saved

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        @contextlib.contextmanager
        def step_aside(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
            with without_pack_hook(self.pack), original(*args, **kwargs):
                yield

        # torch.func's gradient transforms refuse to run under any such hooks.
        with (
            patched({"torch.autograd.graph:disable_saved_tensors_hooks": step_aside}),
            torch.autograd.graph.saved_tensors_hooks(self.pack, lambda saved: saved.tensor),
        ):
            yield

    def nbytes(self, weights: Iterable[torch.Tensor]) -> int:
        """Each storage counts once, and those of `weights` not at all. The model's output must still be alive."""
        storages = {id(storage): storage for saved in self._saved for storage in storages_of(saved.tensor)}
        for weight in weights:
            for storage in storages_of(weight):
                storages.pop(id(storage), None)
        return sum(storage.nbytes() for storage in storages.values())
