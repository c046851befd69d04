"""The options that `budget` and `measure` share, checked before anything runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxsize.cards.card import Card
from fxsize.cards.target import Target, resolve_target
from fxsize.errors import OptionError, require_positive_int
from fxsize.job.optimizers import OptimizerSpec
from fxsize.job.parallel.plan import Plan, parse_parallel
from fxsize.prepare.subject import Subject


@dataclass(frozen=True)
class Job:
    subject: Subject  # its extras are {"loss": a loss that is a module, "groups": and OptimizerSpec's groups and whole}
    optimizer: OptimizerSpec
    loss: Callable[[Any], Any] | None
    activation_checkpointing: Any
    micro_batches: int
    step: Callable[..., Any] | None
    steps: int
    parallel: Plan | None = None

    @property
    def trains(self) -> bool:
        return self.subject.mode == "train"


def make_job(
    model: nn.Module,
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None,
    mode: str,
    optimizer: Any,
    loss: Callable[[Any], Any] | None,
    precision: str | None,
    activation_checkpointing: Any,
    micro_batches: int,
    step: Callable[..., Any] | None,
    steps: int,
    parallel: Any = None,
    world_size: int = 1,
) -> Job:
    plan = parse_parallel(parallel, world_size)
    require_positive_int("micro_batches", micro_batches)
    require_positive_int("steps", steps)
    if loss is not None and not callable(loss):
        raise OptionError(f"loss is a callable of the model's output, not {loss!r}.")
    if step is not None and not callable(step):
        raise OptionError(f"step is a function step(model, optimizer, *inputs), not {step!r}. For a count, use steps.")
    if step is not None and (loss is not None or micro_batches != 1):
        raise OptionError("loss and micro_batches belong to the built-in step. With step=, do both in your step.")
    spec = OptimizerSpec(optimizer)
    extras = {"loss": loss if isinstance(loss, nn.Module) else None, "groups": spec.groups, "optimizer": spec.whole}
    subject = Subject(
        model,
        inputs,
        kwargs,
        mode=mode or "",
        precision=precision,
        extras=extras,
        takes_inputs=None if step is None else (step, 2),
    )
    return Job(subject, spec, loss, activation_checkpointing, micro_batches, step, steps, plan)


def present_card(device: Any) -> torch.device | None:
    """The GPU of this machine that `device` names, as "cuda:0" does."""
    if not isinstance(device, (str, torch.device)) or not str(device).strip().lower().startswith("cuda:"):
        return None
    index = str(device).strip().partition(":")[2]
    count = torch.cuda.device_count()
    if not index.isdecimal() or int(index) >= count:
        raise OptionError(
            f"{device} means a GPU in this machine, which has {count or 'none'}. "
            "To predict for a card that you do not have, name it, as in 'h100-80gb'."
        )
    return torch.device("cuda", int(index))


def target_of(device: Any) -> Target:
    present = present_card(device)
    if present is not None:
        card = torch.cuda.get_device_properties(present)
        return resolve_target(Card(card.name, card.total_memory, (card.major, card.minor)))
    return resolve_target(device.type if isinstance(device, torch.device) else device)
