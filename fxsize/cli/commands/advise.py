"""`fxsize advise`."""

import argparse
from typing import Any

import fxsize
from fxsize.cli import flags
from fxsize.cli.device import single_device
from fxsize.cli.output import Answer, check_destinations, deliver

_MORE = "Each row is a budget of its own, with its cost and the lines of PyTorch that apply it."
_EXAMPLES = """
    fxsize advise torchvision:resnet50 --batch 256 --device t4
    fxsize advise hf:llama/config.json --seq 4096 --device h100 --headroom 5% --out ways.csv
"""


def register(commands: Any) -> None:
    parser = flags.add_command(commands, "advise", "what to change so that a job fits", run, _EXAMPLES, _MORE)
    flags.add_headroom_flag(parser.add_argument)
    flags.add_model_flags(parser)
    flags.add_input_flags(parser)
    flags.add_device_flags(parser, flags.SIZED_DEVICE)
    flags.add_job_flags(parser)
    flags.add_output_flags(parser, ".json or .csv", check="if no row fits on the same hardware")


def run(options: argparse.Namespace) -> Answer:
    check_destinations(options, "advice")
    device = single_device(options)
    from fxsize.cli.job import run_job

    advice = run_job(fxsize.advise, options, device, headroom=options.headroom)
    return deliver(advice, options, passed=advice.best is not None)
