"""Makes a DiagTrans suite of minimal pairs, or audits one. Each source that is given adds pairs."""

import argparse
import functools
import logging

from etils import epath

from crec_jax.commands import flags
from crec_jax.diagnostics import suite
from crec_jax.diagnostics.pairs import audit, language_model, pipeline, summary
from crec_jax.diagnostics.pairs.pictures import Picture
from crec_jax.diagnostics.pairs.sources import annotated, published
from input_pipeline.errors import InputError, some_of
from input_pipeline.records import Record
from input_pipeline.sources import read_annotations
from input_pipeline.sources.photos import absolute
from input_pipeline.sources.splits import split_name

_log = logging.getLogger(__name__)

_PUBLISHED = {
    "valse": published.read_valse,
    "sugarcrepe": published.read_sugarcrepe,
    "winoground": published.read_winoground,
    "nlvr2": published.read_nlvr2,
}
_FILE_SOURCES = ("instances", "gqa", "annotations", *_PUBLISHED)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's flags to its parser."""
    add = parser.add_argument
    add("--output", metavar="FILE", help="the .jsonl file to write")
    add("--images", metavar="DIR", help="the folder of photos (default: each source file's)")
    flags.add_columns_argument(parser)
    add("--seed", type=int, default=0, help="the same seed gives the same file (default: 0)")
    add("--high-minimality", action="store_true", help="keep only pairs that pass every check")

    add = parser.add_argument_group("sources; those with a FILE can be repeated").add_argument
    for name, content in {
        "instances": "COCO's instances.json",
        "gqa": "GQA scene graphs",
        "annotations": "true and false queries in pairs, such as the output of generate",
        "valse": "a VALSE file",
        "sugarcrepe": "a SugarCrepe file, under its own name",
        "winoground": "Winoground's examples.jsonl",
        "nlvr2": "a split of NLVR2",
    }.items():
        add(f"--{name}", action="extend", nargs="+", default=[], metavar="FILE", help=content)
    add("--scenes", type=_positive, metavar="N", help="the first N built-in scenes")
    add(
        "--split",
        type=split_name,
        help="of --scenes (default: val), or of --annotations, whose photos then limit --instances",
    )

    add = parser.add_argument_group("pairs from instances, scene graphs and scenes").add_argument
    add(
        "--max-photos",
        type=_positive,
        default=2000,
        metavar="N",
        help="photos drawn from each source (default: %(default)s)",
    )
    add(
        "--per-factor",
        type=_positive,
        default=6,
        metavar="N",
        help="the most pairs of one factor on a photo (default: %(default)s)",
    )
    add("--proposer", metavar="MODEL", help="an instruction-tuned language model; needs PyTorch")
    add("--detector", action="store_true", help="also verify with the photos preset's detector")

    add = parser.add_argument_group("an existing suite").add_argument
    add(
        "--pairs", metavar="FILE", help="a suite to audit, or to write again with --high-minimality"
    )
    add("--audit", metavar="DIR", help="write a sheet and its pictures here, for people to fill in")
    add(
        "--audit-size",
        type=_positive,
        default=600,
        metavar="N",
        help="pairs on the sheet (default: %(default)s)",
    )
    add("--audited", action="extend", nargs="+", metavar="CSV", help="filled sheets, one a person")


def run(args: argparse.Namespace) -> None:
    """Makes or reads a suite and prints its summary, or reports on filled audit sheets.

    Args:
        args: The parsed flags.

    Raises:
        InputError: A flag or an input file is invalid, or no pair is left.
    """
    _check_flags(args)
    drops = pipeline.Drops()
    if args.audited:
        print(audit.report([audit.read_sheet(epath.Path(path)) for path in args.audited]))
        return
    pairs = suite.read_suite(args.pairs, args.images) if args.pairs else _make(args, drops)
    if args.high_minimality:
        drops["not of high minimality"] += sum(not pair.is_high_minimality for pair in pairs)
        pairs = [pair for pair in pairs if pair.is_high_minimality]
    if pairs and args.output:
        suite.write_suite(args.output, pairs)
        _log.info("Wrote %s.", args.output)
    print(summary.summarize(pairs, drops))
    if not pairs:
        raise InputError("No pair is left, so nothing was written; the reasons are above.")
    if args.audit:
        audit.write_sheet(epath.Path(args.audit), pairs, args.audit_size, args.seed)


def _make(args: argparse.Namespace, drops: pipeline.Drops) -> list[suite.Pair]:
    # Every file is read before the slow stages, so that a mistake in the last one is found early.
    records = _records(args)
    annotated_files = [
        (path, read(epath.Path(path), args.images))
        for read, paths in ((annotated.read_coco, args.instances), (annotated.read_gqa, args.gqa))
        for path in paths
    ]
    known = {p.photo: p for _, pictures in annotated_files for p in pictures if p.is_complete}
    pairs: list[suite.Pair] = []
    for name, read_pairs in _PUBLISHED.items():
        for path in getattr(args, name):
            found = read_pairs(epath.Path(path), args.images, drops)
            pairs += published.with_annotations(found, known, path, drops)
    if records:
        origin = some_of(args.annotations)
        in_split = list(dict.fromkeys(record.photo for record in records))
        photos = set(annotated.sample(in_split, args.max_photos, args.seed, origin))
        found = published.from_records((r for r in records if r.photo in photos), drops)
        pairs += published.with_annotations(found, known, origin, drops)

    sources: list[list[Picture]] = []
    for path, pictures in annotated_files:
        if records and path in args.instances:
            pictures = [picture for picture in pictures if picture.photo in photos]
        pictures = annotated.sample(pictures, args.max_photos, args.seed, path)
        sources.append(annotated.load_and_measure(pictures, path, drops))
    if args.scenes:
        sources.append(annotated.make_scenes(args.split or "val", args.scenes, seed=0))
    proposer = detector = None
    if args.proposer:
        reply = language_model.load(args.proposer)
        proposer = functools.partial(language_model.propose, reply, args.proposer)
    names = sorted(
        {name for group in sources for p in group if not p.is_synthetic for name in p.names}
    )
    if args.detector and names:
        from crec_jax.diagnostics.pairs import detector as owlvit  # JAX takes seconds to import.

        detector = functools.partial(owlvit.check, owlvit.OwlVit(names))
    for pictures in sources:
        pairs += pipeline.from_pictures(
            pictures, drops, args.seed, args.per_factor, args.high_minimality, proposer, detector
        )
    return pipeline.finish(pairs, args.seed)


def _records(args: argparse.Namespace) -> list[Record]:
    records = read_annotations(args.annotations, args.images, args.columns)
    splits = list(dict.fromkeys(record.split for record in records))
    if records and args.split and args.split not in splits:
        raise InputError(f"--split is {args.split}, but --annotations has only {some_of(splits)}.")
    return [record for record in records if args.split in (None, record.split)]


def _check_flags(args: argparse.Namespace) -> None:
    """Refuses combinations of flags that would lose data or be ignored."""
    inputs = [path for name in _FILE_SOURCES for path in getattr(args, name)]
    has_source = bool(inputs or args.scenes)
    if has_source + bool(args.pairs) + bool(args.audited) != 1:
        raise InputError(
            "Give either sources (such as --instances FILE --images DIR, or --scenes 100), "
            "or --pairs with a suite, or --audited with filled sheets."
        )
    if args.audited and (args.output or args.audit):
        raise InputError(
            "--audited prints its report and writes nothing; drop --output and --audit."
        )
    if has_source and not args.output:
        raise InputError("Give --output, the .jsonl file to write.")
    if args.split and not (args.scenes or args.annotations):
        raise InputError("--split applies to --scenes and --annotations, and neither is given.")
    if (args.proposer or args.detector) and not (args.instances or args.gqa or args.scenes):
        raise InputError("--proposer and --detector apply to --instances, --gqa and --scenes.")
    paths = [
        absolute(path) for path in (*inputs, *filter(None, [args.pairs]), *(args.audited or []))
    ]
    if len(set(paths)) < len(paths):
        raise InputError("A file is given twice, which would count its pairs twice.")
    if args.output and not args.output.lower().endswith(".jsonl"):
        raise InputError(f"--output is {args.output}; expected a file name that ends in .jsonl.")


def _positive(written: str) -> int:
    if not written.isdecimal() or int(written) < 1:
        raise argparse.ArgumentTypeError(f"{written!r} is not a whole number from 1")
    return int(written)
