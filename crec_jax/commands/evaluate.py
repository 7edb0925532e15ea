"""Scores a trained model, or any model's answers, against baselines, and writes a report."""

import argparse

from etils import epath

from crec_jax import devices
from crec_jax.commands import flags, model_flags
from input_pipeline.errors import InputError
from input_pipeline.sources.columns import UNITS
from input_pipeline.sources.splits import split_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    model_flags.add_arguments(parser)
    parser.add_argument(
        "--predictions",
        metavar="FILE",
        help="score this table of image, query and box_xyxy, or predict's output, without a model",
    )
    parser.add_argument(
        "--prediction_units",
        choices=list(UNITS),
        help="the units of the boxes in --predictions; default: pixels",
    )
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
    """Scores a model or a table. Without `--annotations`, it uses the workdir's own data.

    Args:
        args: The parsed flags.

    Raises:
        InputError: The flags contradict each other, or an input can't be used.
    """
    if args.predictions is not None:
        _score_file(args)
        return
    if args.prediction_units:
        raise InputError(
            "--prediction_units describes a table of answers: give --predictions FILE."
        )
    output = epath.Path(args.output).expanduser() if args.output else None
    devices.join_cluster(args)
    devices.cache_compiles()
    from crec_jax.evaluation import evaluate, run_notes
    from crec_jax.workdir.run import Workdir, is_hub_name

    workdir, is_shared = Workdir.named(args.workdir), is_hub_name(args.workdir)
    progress = run_notes.unfinished_progress(workdir)
    model = model_flags.load(args, workdir)
    # The paths in a shared model's config are its author's, and are not read on this machine.
    if is_shared and model.config.data.annotations and not args.annotations:
        raise InputError(f"{args.workdir} comes without its data: give --annotations FILE.")
    chosen = evaluate.choose_splits(
        model.config, args.annotations, args.images, args.columns, args.split
    )
    seen = workdir.read_training_photos()
    name = workdir.path.name if args.workdir else "the shipped model"
    evaluate.evaluate_with_baselines(
        model, args.workdir if is_shared else name, chosen, seen, output, progress
    )


def _score_file(args: argparse.Namespace) -> None:
    if args.workdir is not None or args.overrides or args.distributed or args.coordinator:
        raise InputError(
            "--predictions runs no model, so it takes no --workdir, --config or other hosts."
        )
    if not args.annotations:
        raise InputError("--predictions needs the right answers: give --annotations FILE.")
    from crec_jax.evaluation.predictions import evaluate_predictions

    evaluate_predictions(
        args.predictions,
        args.annotations,
        args.images,
        splits=args.split,
        columns=args.columns,
        output=args.output,
        prediction_units=args.prediction_units,
    )
