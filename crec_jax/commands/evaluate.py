"""Scores a trained model against baselines, and writes a report."""

import argparse

from etils import epath

from crec_jax import devices
from crec_jax.commands import flags, model_flags
from input_pipeline.errors import InputError
from input_pipeline.sources.splits import split_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    model_flags.add_arguments(parser)
    flags.add_data_arguments(parser)
    parser.add_argument(
        "--split",
        action="append",
        default=[],
        type=split_name,
        help="repeatable; default: every split but the training one",
    )
    parser.add_argument(
        "--output",
        metavar="DIR",
        help="a local or gs:// folder for results.json, predictions.jsonl and report.html",
    )
    devices.add_cluster_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Without `--annotations`, evaluates on the data that the workdir's config names."""
    output = epath.Path(args.output).expanduser() if args.output else None
    if output and output.exists() and not output.is_dir():
        raise InputError(f"--output {output} is a file; expected a folder.")
    devices.join_cluster(args)
    devices.cache_compiles()
    from crec_jax.evaluation import study
    from crec_jax.inference.workdir import Workdir

    model, workdir = model_flags.load(args), Workdir.named(args.workdir)
    chosen = study.choose_splits(model.config, args.annotations, args.images, args.split)
    seen = workdir.read_training_photos()
    study.study(
        model, workdir.path.name if args.workdir else "the shipped model", chosen, seen, output
    )
