"""Checks this machine's accelerator, or its CPU: a short run, resuming, bfloat16 and speed."""

import argparse
import json

from input_pipeline.errors import InputError
from input_pipeline.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument("--output", metavar="FILE", help="writes the findings as JSON")


def run(args: argparse.Namespace) -> None:
    """Fails if any check does, after reporting them all."""
    from crec_jax.benchmark.selftest import run_selftest, tables
    from crec_jax.devices import cache_compiles

    cache_compiles()  # The resumed run then compiles nothing.
    report = run_selftest()
    print("\n\n".join(table.text() for table in tables(report)))
    if args.output:
        write_atomically(args.output, json.dumps(report, indent=2) + "\n")
    if failed := [name for name, check in report["checks"].items() if not check["passed"]]:
        raise InputError(f"This machine failed the check of: {', '.join(failed)}.")
