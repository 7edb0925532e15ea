"""Measures a model on minimal pairs: pair accuracy, SEC, AFC, CHAIR and POPE.

Run the same command again to resume.
"""

import argparse
import dataclasses
import math

from etils import epath

from crec_jax.diagnostics.settings import Settings
from input_pipeline.errors import InputError

MAX_NEW_TOKENS = 512

_COUNTS = {
    "max_pairs": "diagnose a seeded sample of the pairs, balanced by factor",
    "ig_pairs": "how many of those get AFC, by integrated gradients",
    "gradcam_pairs": "how many also get AFC by Grad-CAM, which is reported apart",
    "hallucination_photos": "how many photos get a caption for CHAIR and POPE's six questions",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's flags to its parser."""
    add = parser.add_argument
    add("--pairs", required=True, metavar="FILE", help="a suite, as the pairs command writes it")
    add("--images", metavar="DIR", help="the folder of photos")
    add("--model", required=True, help='a hub name, a model\'s folder, a workdir, or "shipped"')
    add(
        "--output",
        required=True,
        metavar="DIR",
        help="a local or gs:// folder for results.json, outputs.jsonl, report.html and progress",
    )
    for name, purpose in _COUNTS.items():
        default = getattr(Settings, name)
        add(
            f"--{name}",
            type=_count,
            metavar="N|all",
            help=f"{purpose} (default: {'all' if default is None else default})",
        )
    add("--seed", type=int, help="the seed of those samples (default: %(default)s)")
    add("--max_new_tokens", type=int, metavar="N", help="the longest answer (default: %(default)s)")
    add("--afc_lambda", type=float, help="the weight of AFC's second term (default: %(default)s)")
    add("--blind", action="store_true", help="show a grey image instead: the text-only baseline")
    add(
        "--backend",
        choices=("auto", "flax", "torch"),
        default="auto",
        help="auto takes Flax for SmolVLM, BLIP-VQA and workdirs, and PyTorch for other models",
    )
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="the type of matrix products; auto is float32 on a CPU, though bfloat16 may be faster",
    )
    add(
        "--image_side",
        type=int,
        default=0,
        metavar="PIXELS",
        help="the side of BLIP-VQA's images, such as 224 (default: the model's own)",
    )
    parser.set_defaults(**dataclasses.asdict(Settings()))


def run(args: argparse.Namespace) -> None:
    """Runs the diagnosis. Nothing is written until the suite and the model have loaded.

    Args:
        args: The parsed flags.

    Raises:
        InputError: A flag, the suite or the model is invalid.
    """
    settings = Settings(
        **{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    )
    if settings.max_pairs == 0:
        raise InputError("--max_pairs is 0; expected at least 1, or all.")
    if not 1 <= settings.max_new_tokens <= MAX_NEW_TOKENS:
        raise InputError(
            f"--max_new_tokens is {args.max_new_tokens}; expected 1 to {MAX_NEW_TOKENS}."
        )
    if not 0 <= settings.afc_lambda < math.inf:
        raise InputError(f"--afc_lambda is {args.afc_lambda}; expected a number from 0 up.")
    output = epath.Path(args.output).expanduser()
    # New files in a model's folder would change its identity, and invalidate the progress.
    if (output / "config.json").exists():
        raise InputError(
            f"--output {output} holds a model, with files of its own; name another folder."
        )
    from crec_jax.diagnostics.suite import read_suite

    suite = read_suite(args.pairs, args.images)
    from crec_jax import devices
    from crec_jax.commands.model_under_test import load_model_under_test
    from crec_jax.diagnostics.diagnose import evaluate_model

    devices.cache_compiles()
    under_test, trained_on = load_model_under_test(
        args.model, args.backend, args.dtype, settings.max_new_tokens, args.image_side
    )
    evaluate_model(under_test, args.model, suite, output, settings, trained_on)


def _count(text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a count nor all")
    return None if text == "all" else int(text)
