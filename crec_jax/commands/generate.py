"""Makes counterfactual pairs from referring expressions, in the C-RefCOCO format."""

import argparse
import dataclasses
import logging

from etils import epath

from crec_jax.generation import pipeline, summary
from crec_jax.generation.journal import Journal
from crec_jax.generation.settings import METHODS, Settings
from input_pipeline.errors import InputError
from input_pipeline.sources import read_annotations
from input_pipeline.sources.instances import read_instances

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags."""
    add = parser.add_argument
    add(
        "--annotations",
        action="append",
        required=True,
        metavar="FILE",
        help="true queries, in any format that train reads; repeatable",
    )
    add("--output", required=True, metavar="FILE", help="the JSON file to write")
    add("--instances", metavar="FILE", help="COCO's instances.json, to check against every object")
    add("--images", metavar="DIR", help="the folder that a CSV's or JSON Lines' paths start from")
    add("--split", action="append", help="a split to edit; repeatable (default: all)")
    add("--method", choices=METHODS, help="paper is BERT's, unchecked (default: %(default)s)")
    add("--seed", type=int, help="the same seed gives the same file (default: %(default)s)")
    add(
        "--max-pairs",
        type=int,
        metavar="N",
        help="pairs per expression (default: one for each attribute word)",
    )
    add(
        "--negatives",
        type=int,
        metavar="N",
        help="negatives listed with each true query, for InfoNCE (default: %(default)s)",
    )
    add(
        "--hard-positives",
        type=float,
        metavar="SHARE",
        help="the share of expressions to paraphrase into further pairs (default: %(default)s)",
    )
    add(
        "--max-risk",
        type=float,
        metavar="CHANCE",
        help="the highest estimated chance that a negative fits its photo (default: %(default)s)",
    )
    add("--bert", metavar="MODEL", help="hub name or folder for paper (default: %(default)s)")
    parser.set_defaults(**dataclasses.asdict(Settings()))


def run(args: argparse.Namespace) -> None:
    """Writes the pairs and prints the summary."""
    settings = Settings(**{f.name: getattr(args, f.name) for f in dataclasses.fields(Settings)})
    output = epath.Path(args.output)
    _check_output(output, [*args.annotations, *filter(None, [args.instances])])
    records = read_annotations(args.annotations, args.images)
    if args.instances and settings.method == "paper":
        _log.warning("--method=paper checks nothing against the photo; --instances is unused.")
    is_checked = args.instances and settings.method != "paper"
    instances = read_instances(args.instances) if is_checked else None

    journal = Journal(output.with_name(output.name + ".partial"))
    outcomes = pipeline.generate(records, settings, instances, args.split, journal)
    has_pairs = any(outcome.edits for outcome in outcomes)
    if has_pairs:
        pairs = (pair for outcome in outcomes for pair in outcome.pairs(settings.negatives))
        pipeline.write_pairs(output, pairs)
        _log.info("Wrote %s. Measuring the text-only accuracy.", output)
    print(summary.summarize(outcomes))
    journal.discard()
    if not has_pairs:
        raise InputError(f"No expression got a negative, so {output} was not written; see above.")


def _check_output(output: epath.Path, inputs: list[str]) -> None:
    """Refuses, before the long part, a path that would lose data or not read back."""
    if output.is_dir() or output.suffix.lower() != ".json":
        raise InputError(f"--output is {output}; expected a file name that ends in .json.")
    if output.resolve() in [epath.Path(path).resolve() for path in inputs]:
        raise InputError(f"--output {output} is also an input and would be lost; choose another.")
