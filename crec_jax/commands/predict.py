"""Boxes what each query describes, or names the word that doesn't fit. Gives JSON lines."""

import argparse
import dataclasses
import functools
import json
import logging
import os
import pathlib
import tempfile
from collections.abc import Sequence
from typing import Any

from etils import epath

from crec_jax import devices
from crec_jax.commands import flags, model_flags
from crec_jax.predict.folders import answer_file, asking, formats, label_studio, labels, questions
from crec_jax.predict.folders.training_table import write_training_table
from crec_jax.predict.predictor import Predictor, check_options, check_queries
from crec_jax.pretrained import sam
from input_pipeline.errors import InputError, some_of
from input_pipeline.files import is_remote
from input_pipeline.images import load_image
from input_pipeline.sources.photos import FilePhoto

logger = logging.getLogger(__name__)

_FORMATS = {
    "coco": formats.write_coco,
    "coco_results": formats.write_coco_results,
    "yolo": formats.write_yolo,
    "voc": formats.write_voc,
}
_FOR_MANY_PHOTOS = (*_FORMATS, "label_studio", "task_per", "pictures", "training_table")
_SURE = 0.75  # On COCO's photos, about half of the boxes with a lower score are wrong.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    add = parser.add_argument
    add("--image", action="append", metavar="FILE|URL", help="one photo")
    add("--query", action="append", metavar="TEXT", help="a phrase; repeatable")
    add(
        "--output",
        metavar="FILE",
        help="for one photo, a .png, .jpg or .webp file to draw the results into; "
        "for many, a .jsonl file that gets the lines, and lets a run resume",
    )
    add(
        "--threshold",
        type=float,
        default=0.5,
        metavar="P",
        help="the probability from which a query is found (default: %(default)s)",
    )
    add("--top_k", type=int, metavar="N", help="box up to N distinct objects for each query")
    add(
        "--all",
        action="store_true",
        help="box every object that fits a query and whose own score reaches --threshold",
    )
    add(
        "--masks",
        nargs="?",
        const=sam.DEFAULT,
        default=False,
        metavar="MODEL",
        help="give each box a mask, with facebook/sam-vit-base or the SAM model of this hub name "
        "or folder; needs the torch extra",
    )
    add(
        "--explain",
        action="store_true",
        help="for one photo, also print and draw each query's parts with their probabilities",
    )
    model_flags.add_arguments(parser)

    add = parser.add_argument_group("many photos").add_argument
    add("--images", metavar="DIR", help="ask every photo in a folder, or find the table's there")
    add(
        "--annotations",
        action="append",
        metavar="TABLE",
        help="rows of image and query, in place of --query; repeatable",
    )
    add(
        "--categories",
        metavar="FILE",
        help="in place of --query, ask a COCO file's photos for its categories, keeping its ids",
    )
    add("--coco", metavar="FILE", help="also write the boxes as COCO JSON")
    add("--coco_results", metavar="FILE", help="also write them in COCO's results format")
    add("--yolo", metavar="DIR", help="also write a data set for YOLO, with copies of the photos")
    add("--voc", metavar="DIR", help="also write a data set in Pascal VOC's layout")
    add("--label_studio", metavar="FILE", help="also write pre-annotations for Label Studio")
    add(
        "--task_per",
        choices=("query", "photo"),
        help="one task in Label Studio for each query, or for each photo with the queries as its "
        "labels (default: photo with --all, else query)",
    )
    add("--training_table", metavar="FILE", help="also write the sure answers as a .jsonl table")
    add("--pictures", metavar="DIR", help="also draw each photo's results")
    add(
        "--batch_size",
        type=int,
        metavar="N",
        help="photos asked together (default: 1 on a CPU, else config.eval.photos_per_device)",
    )
    flags.add_columns_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Answers the queries. All input is checked before the model is loaded.

    Args:
        args: The parsed flags.

    Raises:
        InputError: The flags don't fit together, or a photo can't be read.
    """
    if bool(args.image) == (args.images is not None or bool(args.annotations or args.categories)):
        raise InputError("Give either --image, or for many photos --images or --annotations.")
    if sum(map(bool, (args.query, args.annotations, args.categories))) != 1:
        raise InputError(
            "Give the queries either with --query or in a file, with --annotations or --categories."
        )
    check_queries(args.query or [])
    check_options(args.threshold, args.top_k, args.batch_size)
    devices.cache_compiles()
    if args.image:
        _ask_one(args)
    else:
        _ask_many(args)


def _ask_one(args: argparse.Namespace) -> None:
    if len(args.image) > 1:
        raise InputError(
            f"--image is given {len(args.image)} times; give one photo at a time, "
            "or their folder with --images."
        )
    for flag in _FOR_MANY_PHOTOS:
        if getattr(args, flag):
            raise InputError(f"--{flag} is for many photos; give --images or --annotations.")
    image = load_image(os.path.expanduser(args.image[0]))  # noqa: PTH111 (it may be a URL)
    if args.output:
        from crec_jax import drawing  # Its fonts come with matplotlib, which is slow to import.

        drawing.picture_format(args.output)
    predictor = Predictor(model_flags.load(args))
    explanations = predictor.explain(image, args.query, **_options(args))
    for each in explanations:
        tree = {"tree": dataclasses.asdict(each.tree)} if args.explain else {}
        print(json.dumps(dataclasses.asdict(each.result) | tree), flush=True)
    if args.output:
        results = [each.result for each in explanations]
        trees = [each.tree for each in explanations] if args.explain else None
        drawing.save_picture(drawing.draw_results(image, results, trees=trees), args.output)


def _ask_many(args: argparse.Namespace) -> None:
    if args.explain:
        raise InputError("--explain is for one photo; give it with --image.")
    if args.output and (is_remote(args.output) or not args.output.lower().endswith(".jsonl")):
        raise InputError(
            f"--output is {args.output}; for many photos it is a local .jsonl file, which grows "
            "with each answer. Drawings go in the folder --pictures."
        )
    if args.training_table and not args.training_table.lower().endswith(".jsonl"):
        raise InputError(f"--training_table is {args.training_table}; end its name in .jsonl.")
    if args.training_table and args.top_k:
        raise InputError("--training_table can't take --top_k, whose further boxes are no answers.")
    classes = None
    if args.annotations:
        asked = questions.of_tables(args.annotations, args.images, args.columns)
    elif args.categories:
        asked, classes = questions.of_categories(args.categories, args.images)
    else:
        _check_copies_lie_elsewhere(args)
        asked = questions.of_folder(args.images, args.query)
    if args.label_studio and not all(isinstance(each.photo, FilePhoto) for each in asked):
        raise InputError("--label_studio needs each photo's path; give a table or a folder.")
    model, options = model_flags.load(args), _options(args)
    predict = functools.partial(
        Predictor(model).predict_many, batch_size=args.batch_size, **options
    )
    with tempfile.TemporaryDirectory() as scratch:
        path = pathlib.Path(args.output or f"{scratch}/answers.jsonl")
        with answer_file.open_answers(path, answer_file.settings_hash(model, **options)) as answers:
            failed = set(asking.ask(predict, asked, answers, echo=not args.output))
            answered = [question for question in asked if question.image not in failed]
            if answered:
                _export(args, answered, answers, classes)
    if failed:
        raise InputError(f"{len(failed)} of {len(asked)} photos failed: {some_of(sorted(failed))}.")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the predictor's options that decide an answer."""
    shared = {"threshold": args.threshold, "top_k": args.top_k}
    return shared | {"all_instances": args.all, "masks": args.masks}


def _check_copies_lie_elsewhere(args: argparse.Namespace) -> None:
    def place(*parts: str) -> pathlib.PurePath:
        path = os.fspath(epath.Path(*parts).expanduser())
        return pathlib.PurePath(path if is_remote(path) else os.path.realpath(path))

    for flag, copies in {"yolo": "images", "voc": "JPEGImages"}.items():
        folder = getattr(args, flag)
        if folder and args.images and place(folder, copies).is_relative_to(place(args.images)):
            raise InputError(
                f"--{flag} would copy the photos into --images, where the next run would ask them "
                "too. Choose a folder outside it."
            )


def _export(
    args: argparse.Namespace,
    answered: Sequence[questions.Question],
    answers: answer_file.AnswerFile,
    classes: dict[str, int] | None,
) -> None:
    """Writes the exports that the flags ask for, and logs how many boxes are unsure."""
    labelled = labels.of_answers(answered, answers, classes)
    for flag, write in _FORMATS.items():
        if target := getattr(args, flag):
            write(target, labelled)
    if args.label_studio:
        per_photo = args.task_per == "photo" if args.task_per else args.all
        label_studio.write_tasks(args.label_studio, answered, answers, per_photo)
    if args.training_table:
        write_training_table(args.training_table, answered, answers)
    if args.pictures:
        from crec_jax.predict.folders import pictures  # It imports matplotlib, which is slow.

        pictures.write_pictures(args.pictures, answered, answers)
    scores = [each.score or 0.0 for photo in labelled.photos for each in photo.objects()]
    logger.info(
        "Photos answered: %d. Boxes: %d, of which %d are unsure (a score below %s).",
        *(len(answered), len(scores), sum(score < _SURE for score in scores), _SURE),
    )
