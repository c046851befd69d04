"""`fxsize measure`."""

import argparse
from typing import Any

import fxsize
from fxsize.cli import flags
from fxsize.cli.output import Answer, check_destinations, deliver

_MORE = "The job really runs, so it needs the memory. Weights get random values."
_EXAMPLES = """
    fxsize measure torchvision:resnet50 --input 8,3,224,224 --device cpu
    fxsize measure hf:openai-community/gpt2 --batch 8 --seq 1024 --device cuda:0
"""


def register(commands: Any) -> None:
    parser = flags.add_command(
        commands, "measure", "run the job on this machine, to check a budget", run, _EXAMPLES, _MORE
    )
    flags.add_model_flags(parser)
    flags.add_input_flags(parser)
    add = parser.add_argument_group("the device").add_argument
    add("-d", "--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    flags.add_job_flags(parser, parallel=False)
    flags.add_output_flags(parser, ".json")


def run(options: argparse.Namespace) -> Answer:
    check_destinations(options, "measurement")
    from fxsize.cli.job import job_options
    from fxsize.cli.workload import Workload

    workload = Workload(options, device="cpu" if options.device == "cpu" else None)
    arguments = workload.arguments()
    job = job_options(options, workload)
    measurement = fxsize.measure(workload.model, arguments.args, kwargs=arguments.kwargs, device=options.device, **job)
    return deliver(workload.annotated(measurement, arguments), options)
