"""Keeping a user's step away from the originals that it can reach through its globals and closures."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from fxsize.errors import OptionError
from fxsize.internals.modules import own_parameters
from fxsize.internals.patches import Replacement, patched
from fxsize.internals.private import require


def _with_own_step(base: Any) -> list[str]:
    """Where torch's subclasses of `base` define `step`."""
    names = [f"{base.__module__}:{base.__qualname__}.step"] if "step" in vars(base) else []
    for kind in base.__subclasses__():
        if kind.__module__.startswith("torch.optim.") and "<locals>" not in kind.__qualname__:
            names += _with_own_step(kind)
    return names


def _stepping_optimizers() -> list[str]:
    """The `step` of each class that has had an instance. Torch wraps it at the first one, and must find it unchanged."""
    return [name for name in _with_own_step(torch.optim.Optimizer) if getattr(require(name), "hooked", False)]


@contextlib.contextmanager
def protecting_callers_objects(is_original: Callable[[torch.Tensor], bool]) -> Iterator[None]:
    """A scheduler of the caller's stands still; the caller's model and optimizer refuse to run."""

    def holds_originals(optimizer: Any) -> bool:
        return any(is_original(parameter) for group in optimizer.param_groups for parameter in group["params"][:1])

    def step_scheduler(original: Callable[..., Any], scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        return None if holds_originals(scheduler.optimizer) else original(scheduler, *args, **kwargs)

    def use_optimizer(original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if holds_originals(optimizer):
            raise OptionError(
                "The step uses an optimizer of your own model, but it runs on a copy. "
                "Pass that optimizer as optimizer=, and use the step's second argument."
            )
        return original(optimizer, *args, **kwargs)

    def call_module(original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_original, own_parameters(module))):
            raise OptionError(
                "The step calls your own model, but it must run on a copy. Use the step's first argument."
            )
        return original(module, *args, **kwargs)

    replacements: dict[str, Replacement] = dict.fromkeys(_with_own_step(LRScheduler), step_scheduler)
    replacements |= dict.fromkeys(_stepping_optimizers(), use_optimizer)
    replacements |= {"torch.optim:Optimizer.zero_grad": use_optimizer, "torch.nn:Module._call_impl": call_module}
    with patched(replacements):
        yield
