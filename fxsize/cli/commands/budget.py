"""`fxsize budget`."""

import argparse
from typing import Any

import fxsize
from fxsize.cli import flags
from fxsize.cli.device import single_device
from fxsize.cli.output import Answer, check_destinations, deliver

_EXAMPLES = """
    fxsize budget torchvision:resnet50 --input 64,3,224,224 --device t4
    fxsize budget timm:vit_base_patch16_224 -b 128 -p bf16-mixed -d rtx-4090 --check
    fxsize budget hf:openai-community/gpt2 --batch 8 --seq 1024 --device t4
    fxsize budget hf:llama/config.json --seq 4096 --lora 16 -d h100 --out report.html
    fxsize budget train.py:Net -i 32,3,64,64 -i 32:int64 --step train.py:step
"""


def register(commands: Any) -> None:
    parser = flags.add_command(commands, "budget", "the memory that a job takes, and whether it fits", run, _EXAMPLES)
    flags.add_model_flags(parser)
    flags.add_input_flags(parser)
    flags.add_device_flags(parser)
    flags.add_job_flags(parser)
    add = flags.add_output_flags(parser, flags.BUDGET_FORMATS, check="if the job does not fit")
    flags.add_depth_flag(add, "the report's graph")


def run(options: argparse.Namespace) -> Answer:
    check_destinations(options, "budget")
    device = single_device(options)
    from fxsize.cli.job import run_job

    budget = run_job(fxsize.budget, options, device)
    return deliver(budget, options, passed=bool(budget.fits))
