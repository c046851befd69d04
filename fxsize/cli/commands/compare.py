"""`fxsize compare`."""

import argparse
from typing import Any

import fxsize
from fxsize.cli import flags
from fxsize.cli.device import single_device
from fxsize.cli.output import Answer, check_destinations, deliver

_MORE = "Shapes include the batch, unlike torchsummary's. No other tool needs to be installed."
_EXAMPLES = """
    fxsize compare torchvision:vgg16 --input 64,3,224,224
    fxsize compare model.py:Net --input 1,1,28,28 --optimizer sgd --device cpu
"""


def register(commands: Any) -> None:
    summary = "torchsummary's figures beside the budget, and why they differ"
    parser = flags.add_command(commands, "compare", summary, run, _EXAMPLES, _MORE)
    flags.add_model_flags(parser)
    flags.add_input_flags(parser)
    flags.add_device_flags(parser)
    flags.add_job_flags(parser)
    flags.add_output_flags(parser, ".json", check="if the job does not fit")


def run(options: argparse.Namespace) -> Answer:
    check_destinations(options, "comparison")
    device = single_device(options)
    from fxsize.cli.job import run_job

    comparison = run_job(fxsize.compare, options, device)
    return deliver(comparison, options, passed=bool(comparison.budget.fits))
