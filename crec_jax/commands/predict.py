"""Boxes what each query describes, or names the word that doesn't fit. Prints JSON lines."""

import argparse
import dataclasses
import json
import os

from etils import epath

from crec_jax import devices, drawing
from crec_jax.commands import model_flags
from input_pipeline.errors import InputError
from input_pipeline.images import load_image


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    add = parser.add_argument
    add("--image", action="append", required=True, metavar="FILE", help="the photo")
    add("--query", action="append", required=True, metavar="TEXT", help="a phrase; repeatable")
    add("--output", metavar="PICTURE", help="draw the results into a .png, .jpg or .webp file")
    add(
        "--threshold",
        type=float,
        default=0.5,
        metavar="P",
        help="the probability from which a query is found (default: %(default)s)",
    )
    add("--top_k", type=int, metavar="N", help="box up to N distinct objects for each query")
    model_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Checks all input before it loads the model."""
    if len(args.image) > 1:
        raise InputError(f"--image is given {len(args.image)} times; give one photo at a time.")
    path = epath.Path(args.image[0]).expanduser()
    image = load_image(path)
    if args.output:
        drawing.picture_format(args.output)
        if os.path.realpath(epath.Path(args.output).expanduser()) == os.path.realpath(path):
            raise InputError(f"--output {args.output} is the photo itself; choose another name.")
    from crec_jax.predict import Predictor, check_options, check_queries

    check_queries(args.query)
    check_options(args.threshold, args.top_k)
    devices.cache_compiles()
    predictor = Predictor(model_flags.load(args))
    results = predictor.predict(image, args.query, args.threshold, args.top_k)
    for result in results:
        print(json.dumps(dataclasses.asdict(result)), flush=True)
    if args.output:
        drawing.save_picture(drawing.draw_results(image, results), args.output)
