"""Measures the speed of the paper's network on this machine. It needs no data and no weights."""

import argparse
import json

from crec_jax import config as configs
from crec_jax.commands import flags
from input_pipeline.errors import InputError
from input_pipeline.files import write_atomically

USUAL_PARTS = ("single_query", "evaluate", "train", "fewer_queries", "pipeline")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    flags.add_config_argument(parser, f"{configs.DEFAULT}:refcoco")
    parser.add_argument("--output", metavar="FILE", help="writes the figures as JSON")
    parser.add_argument(
        "--only",
        action="append",
        choices=(*USUAL_PARTS, "photos"),
        help="runs this part alone; repeat it for several. photos runs only when named, since it "
        "needs PyTorch and downloads its encoders",
    )
    parser.add_argument(
        "--repeats", type=int, default=5, metavar="N", help="timed calls (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    """Leaves the compile cache off, so that compile times are those of a first run."""
    config = configs.load_config(args.config, args.overrides)
    if config.family != "grid":
        raise InputError(
            f"config.family is {config.family!r}; the benchmark's --config is for 'grid'."
        )
    if args.repeats < 1:
        raise InputError(f"--repeats is {args.repeats}; it must be at least 1.")
    from crec_jax.benchmark.run import run_benchmark, tables

    report = run_benchmark(config, args.only or USUAL_PARTS, args.repeats)
    print("\n\n".join(table.text() for table in tables(report)))
    if args.output:
        write_atomically(args.output, json.dumps(report, indent=2) + "\n")
