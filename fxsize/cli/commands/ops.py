"""`fxsize ops`."""

import argparse
from typing import Any

import fxsize
from fxsize.cli import flags
from fxsize.cli.op_table import analysis_text, check_table_flags
from fxsize.cli.output import Answer, check_destinations, deliver

_EXAMPLES = """
    fxsize ops torchvision:resnet50 --input 64,3,224,224
    fxsize ops model.py:Net --arg width=256 --input 1x1x28x28 --out graph.svg
    fxsize ops hf:google-bert/bert-base-uncased --sort output_bytes --top 10
    fxsize ops timm:convnext_tiny --depth 2 --columns shape,flops --format markdown
"""


def register(commands: Any) -> None:
    parser = flags.add_command(commands, "ops", "the shape, bytes and FLOPs of every op", run, _EXAMPLES)
    flags.add_model_flags(parser)
    flags.add_input_flags(parser)
    add = parser.add_argument_group("the forward pass").add_argument
    flags.add_mode_flag(add)
    flags.add_precision_flag(add)
    add(
        "--run-on",
        default="meta",
        help="where shapes are found: meta, or cpu or cuda with real tensors (default: meta)",
    )
    add("--tracer", default="auto", help="auto, symbolic or concrete (default: auto)")
    flags.add_table_flags(parser)
    flags.add_output_flags(parser, ".html, .svg, .png, .dot, .mmd, .graphml, .csv or .json")


def run(options: argparse.Namespace) -> Answer:
    check_destinations(options, "analysis")
    check_table_flags(options)
    from fxsize.cli.workload import Workload

    workload = Workload(options, device=None if options.run_on == "cuda" else "cpu")
    arguments = workload.arguments()
    analysis = fxsize.analyze(
        workload.model,
        arguments.args,
        kwargs=arguments.kwargs,
        mode=options.mode,
        precision=options.precision,
        run_on=options.run_on,
        tracer=options.tracer,
    )
    analysis = workload.annotated(analysis, arguments)
    return deliver(analysis, options, text=lambda: analysis_text(analysis, options))
