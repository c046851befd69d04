"""Fits a saved optimizer state to an optimizer, whose model may have changed since."""

import difflib
from dataclasses import dataclass, field
from typing import Any

import torch

from fxsize.checkpoints.contents import NAMES_KEY, Contents, key_text
from fxsize.checkpoints.errors import listed
from fxsize.checkpoints.matching import Match, Target
from fxsize.checkpoints.stored import StoredTensor, materialize, members_of, placeholders_in, tensors_in
from fxsize.errors import unknown_name
from fxsize.results.base import Note

# How this machine runs the optimizer, not what it computes: these stay as the caller set them.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
# Settings that older releases of torch did not have, or that a scheduler adds.
_OPTIONAL = (*_IMPLEMENTATION, "maximize", "amsgrad", "decoupled_weight_decay", "initial_lr", "params", "param_names")
# Optimizers whose settings look alike, and an entry that each needs in a parameter's state.
_NEEDED_STATE = {"Adam": "exp_avg_sq", "AdamW": "exp_avg_sq", "RAdam": "exp_avg_sq", "Adamax": "exp_inf"}
# State with one value for each of the parameter's. Others (Adafactor's, 8-bit ones) have shapes of their own.
_ELEMENTWISE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf", "ax")
_BUFFER_NAMES = ("running_mean", "running_var", "num_batches_tracked")


@dataclass
class OptimizerPlan:
    """`states` has the saved state of each parameter that keeps one, by its position in the optimizer."""

    key: str
    saved: dict[str, Any]
    fault: str | None = None  # why none of it can be used
    states: dict[int, Any] = field(default_factory=dict)
    dropped: dict[int, str] = field(default_factory=dict)  # the names of those that keep their present state
    notes: list[Note] = field(default_factory=list)


def plan_optimizer(
    optimizer: Any, contents: Contents, key: str | None, root: object, match: Match, target: Target
) -> OptimizerPlan | None:
    if key is not None and key not in contents.optimizers:
        raise unknown_name("optimizer_key", key, contents.optimizers)
    keys = [key] if key is not None else list(contents.optimizers)[:32]
    if key is None and contents.version is not None:
        keys = [name for name in keys if name == "optimizer"]
    if not keys:
        return None
    names = members_of(root).get(NAMES_KEY) if contents.version is not None else None
    plans = [
        _plan(optimizer, k, contents.optimizers[k], names if k == "optimizer" else None, match, target) for k in keys
    ]

    def merit(plan: OptimizerPlan) -> tuple[bool, int, float]:
        # A GAN's two may fit equally, and are then told apart as "netG" and "optimizerG" are.
        alike = difflib.SequenceMatcher(None, plan.key[-50:], match.weights.key[-50:]).ratio()
        return plan.fault is None, -len(plan.dropped), alike

    plan = max(plans, key=merit)
    if len(plans) > 1:
        others = listed(repr(other.key) for other in plans if other is not plan)
        message = f"The file has several optimizers. Took {plan.key!r}; choose another with optimizer_key=: {others}."
        plan.notes.append(Note("checkpoint-several-optimizers", message))
    return plan


def _plan(optimizer: Any, key: str, saved: dict[str, Any], names: Any, match: Match, target: Target) -> OptimizerPlan:
    plan = OptimizerPlan(key, saved, _other_kind(optimizer, saved))
    if plan.fault:
        return plan
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    name_of = {id(value): name for name, value in reversed(list(target.state.items()))}
    sizes, saved_sizes = (
        [len(g["params"]) for g in groups] for groups in (optimizer.param_groups, saved["param_groups"])
    )
    by_name = _owners_by_name(names, saved, match, target, len(indices))
    if by_name is None and (sizes != saved_sizes or match.missing or match.unexpected):
        by_name = _owners_by_order(saved, match, target, indices)
    if by_name is None and sizes != saved_sizes:
        plan.fault = (
            f"its groups have {listed(saved_sizes)} parameters, this optimizer's have {listed(sizes)}, "
            "and the file does not say which they were"
        )
        return plan
    owners = by_name if by_name is not None else [id(parameter) for parameter in parameters]
    index_of = {owner: index for owner, index in zip(owners, indices, strict=True) if owner is not None}
    changed = {id(target.state.get(name)) for name in [*match.mismatched, *match.missing]}
    for position, parameter in enumerate(parameters):
        state = saved["state"].get(index_of[id(parameter)]) if id(parameter) in index_of else None
        if id(parameter) not in index_of or (state and (id(parameter) in changed or not _fits(state, parameter))):
            plan.dropped[position] = name_of.get(id(parameter), f"parameter {position}")
        elif state:
            plan.states[position] = state
    if plan.dropped and isinstance(optimizer, torch.optim.LBFGS):  # it has one flat state for all parameters
        plan.states.clear()
    if plan.dropped:
        message = (
            f"The saved optimizer state does not fit {listed(plan.dropped.values(), 50)} (changed or new), "
            "for which the optimizer keeps its own."
        )
        plan.notes.append(Note("checkpoint-optimizer-state-dropped", message))
    return plan


def _other_kind(optimizer: Any, saved: dict[str, Any]) -> str | None:
    groups, name = saved["param_groups"], type(optimizer).__name__
    if len(groups) != len(optimizer.param_groups):
        return f"it has {len(groups)} parameter groups and this optimizer has {len(optimizer.param_groups)}"
    if not all(isinstance(index, int | str | StoredTensor) for group in groups for index in group["params"]):
        return "its parameter groups are damaged"
    if lacking := [s for s in optimizer.defaults if s not in _OPTIONAL and any(s not in group for group in groups)]:
        return f"it is from another kind of optimizer than {name}: it has no {listed(lacking)}"
    needed = _NEEDED_STATE.get(name)
    if needed and any(state and needed not in members_of(state) for state in saved["state"].values()):
        return f"it is from another kind of optimizer than {name}: its state has no {needed}"
    if classes := placeholders_in([groups, saved["state"]]):
        return f"it holds a {listed(classes)}, which only its own code can rebuild"
    return next((f"a tensor in it {t.obstacle}" for t in tensors_in(saved["state"]) if t.obstacle), None)


def _owners_by_name(names: Any, saved: dict[str, Any], match: Match, target: Target, count: int) -> list[Any] | None:
    """The id of the parameter that each saved one now is, where the file names them."""
    own = isinstance(names, list)
    if not own:
        names = [name for group in saved["param_groups"] for name in members_of(group.get("param_names")).values()]
    if len(names) != count:
        return None
    names = [key_text(name) for name in names]
    if not all(name in match.weights.entries for name in names):  # such as a loss's, which is not in the model
        return None
    return _owners(names, match, target)


def _owners(names: list[str], match: Match, target: Target) -> list[Any]:
    now_called = {source: name for name, source in match.sources.items()}
    return [id(target.state[now_called[n]]) if now_called.get(n) in target.state else None for n in names]


def _owners_by_order(saved: dict[str, Any], match: Match, target: Target, indices: list[Any]) -> list[Any] | None:
    """One group made from `model.parameters()` lists them in the order of the weights that were saved with it."""
    buffers = {id(buffer) for buffer in target.model.buffers()}
    first_names: dict[object, str] = {}
    for name, tensor in match.weights.tensors.items():
        is_buffer = name.endswith(_BUFFER_NAMES) or id(target.state.get(match.spelling.get(name, ""))) in buffers
        if not is_buffer:
            first_names.setdefault(tuple((p.storage, p.offset, p.shape) for p in tensor.dense_parts()), name)
    names = list(first_names.values())
    if len(saved["param_groups"]) != 1 or len(names) != len(indices):
        return None
    pairs = zip(names, indices, strict=True)
    agree = all(_fits(saved["state"].get(index, {}), match.weights.entries[name]) for name, index in pairs)
    return _owners(names, match, target) if agree else None


def _fits(state: object, parameter: Any) -> bool:
    if not isinstance(state, dict):
        return False
    if isinstance(parameter, torch.Tensor) and torch.nn.parameter.is_lazy(parameter):
        return True
    tensors = [state[name] for name in _ELEMENTWISE if isinstance(state.get(name), StoredTensor)]
    return all(tensor.shape == tuple(parameter.shape) for tensor in tensors if tensor.dtype.is_floating_point)


def load_optimizer(optimizer: Any, plan: OptimizerPlan) -> None:
    """Each tensor is read to its parameter's device and becomes the state: there is no second copy."""
    groups: list[dict[str, Any]] = []
    parameters: list[torch.Tensor] = []
    for group, saved in zip(optimizer.param_groups, plan.saved["param_groups"], strict=True):
        settings = {k: v for k, v in saved.items() if k not in (*_IMPLEMENTATION, "params", "param_names")}
        positions = list(range(len(parameters), len(parameters) + len(group["params"])))
        groups.append({**group, **materialize(settings), "params": positions})
        parameters.extend(group["params"])

    def read_state(position: int) -> Any:
        device = parameters[position].device
        return materialize(plan.states[position], lambda t: t.read().to(device) if t.shape else t.read())

    indices = {index for group in plan.saved["param_groups"] for index in group["params"]}
    state: dict[Any, Any] = {
        k: materialize(v) for k, v in plan.saved["state"].items() if isinstance(k, str) and k not in indices
    }
    state.update({position: read_state(position) for position in plan.states})
    # Adagrad makes its state when it is created, not in its first step.
    state.update({at: optimizer.state[parameters[at]] for at in plan.dropped if parameters[at] in optimizer.state})
    beside = {k: v for k, v in plan.saved.items() if k not in ("state", "param_groups", "defaults")}
    optimizer.load_state_dict({**materialize(beside), "state": state, "param_groups": groups})
