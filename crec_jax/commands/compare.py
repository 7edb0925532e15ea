"""Sets evaluations side by side, with their differences and their means over seeds."""

import argparse

from input_pipeline.errors import InputError
from input_pipeline.sources.splits import split_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    add = parser.add_argument
    add(
        "folders",
        nargs="+",
        metavar="FOLDER",
        help="an --output of evaluate, or a workdir; the others are compared with the first",
    )
    add(
        "--name",
        action="append",
        default=[],
        help="a label for each folder (default: its differing keys)",
    )
    add("--split", action="append", default=[], type=split_name, help="repeatable; default: all")
    add(
        "--metric",
        action="append",
        default=[],
        metavar="KEY",
        help="a key of results.json, such as acc_cf or edited_word_given.acc_cf; repeatable "
        "(default: acc_box, acc_cls, acc_cf and auroc)",
    )
    add("--means_only", action="store_true", help="leave out the runs that are part of a mean")
    add("--splits_as_columns", action="store_true", help="as in the paper's tables; not for csv")
    add("--plot", metavar="FILE", help="also draw the metrics against the keys that the runs vary")
    add("--format", choices=["text", "markdown", "csv", "latex"], default="text")


def run(args: argparse.Namespace) -> None:
    """Prints the table. Warnings go to stderr, so that the table can be redirected to a file.

    Args:
        args: The parsed flags.

    Raises:
        InputError: A folder holds no evaluation, or a flag doesn't fit the folders.
    """
    if args.name and len(args.name) != len(args.folders):
        raise InputError(
            f"There are {len(args.folders)} folders and {len(args.name)} of --name; "
            "give one for each folder, or none."
        )
    if args.splits_as_columns and args.format == "csv":
        raise InputError("A CSV file has a row for each split; leave out --splits_as_columns.")
    from crec_jax.evaluation import compare, compare_layouts

    evaluations = compare.read_evaluations(args.folders, args.name)
    lines = compare.compare(evaluations, args.split, args.metric, args.means_only)
    if args.plot:
        from crec_jax import drawing

        drawing.save_picture(compare_layouts.plot(lines), args.plot)
    if args.format == "csv":
        print(compare_layouts.spreadsheet(lines), end="")
    else:
        layout = (
            compare_layouts.table_by_splits if args.splits_as_columns else compare_layouts.table
        )
        print(getattr(layout(lines), args.format)())
