"""Rows that describe training runs on real GPUs, and the `fxsize.budget` call that predicts each."""

import contextlib
import functools
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
    checkpoint_wrapper,
)

PUBLISHED = Path(__file__).parent / "data" / "gpu_runs.json"


def published_runs():
    return json.loads(PUBLISHED.read_text(encoding="utf-8"))


def _model(spec):
    name, options = spec["name"], spec["options"]
    if spec["library"] == "torchvision":
        import torchvision

        try:
            return torchvision.models.get_model(name, **options)
        except (NotImplementedError, RuntimeError):  # a constructor that reads tensor values
            with torch.device("cpu"):
                return torchvision.models.get_model(name, **options).to("meta")
    if spec["library"] == "timm":
        import timm

        return timm.create_model(name, **options)
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**options))


def _output_and_loss(run, model, x, target):
    if run["loss"] == "own":
        output = model(input_ids=x, labels=target)
        return output, output.loss
    output = model(x)
    if run["loss"] == "cross_entropy":
        return output, F.cross_entropy(output, target)
    return output, output.last_hidden_state.float().pow(2).mean()


def _step(run, model, optimizer, x, target):
    def zero_grad_if(moment):
        if run["zero_grad"] == moment:
            optimizer.zero_grad()

    zero_grad_if("before_forward")
    dtype = run["autocast"] and getattr(torch, run["autocast"])
    with torch.autocast("cuda", dtype=dtype) if dtype else contextlib.nullcontext():
        output, loss = _output_and_loss(run, model, x, target)
    if not run["keeps_output"]:
        del output
    zero_grad_if("before_backward")
    loss.backward()
    optimizer.step()
    zero_grad_if("after_step")


def build(run):
    """(model, inputs, options) on meta, for `fxsize.budget(model, inputs, **options)`."""
    with torch.device("meta"):
        model = _model(run["model"]).to(getattr(torch, run["weights"]))
        inputs = tuple(torch.zeros(one["shape"], dtype=getattr(torch, one["dtype"])) for one in run["inputs"])
    if run["checkpointed"]:
        wrap = functools.partial(checkpoint_wrapper, preserve_rng_state=False)
        apply_activation_checkpointing(model, wrap, lambda module: type(module).__name__ in run["checkpointed"])
    options = {
        "device": run["device"],
        "optimizer": functools.partial(getattr(torch.optim, run["optimizer"]), **run["optimizer_options"]),
        "step": functools.partial(_step, run),
        "steps": run["steps"],
    }
    return model, inputs, options
