"""Flags that several commands share."""

import argparse

from ml_collections import ConfigDict

from crec_jax import config as configs


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """`--annotations` and `--images`."""
    parser.add_argument(
        "--annotations",
        action="append",
        default=[],
        metavar="FILE",
        help="an annotation file in any format; repeat it to merge several",
    )
    parser.add_argument("--images", metavar="DIR", help="the folder of photos")


def add_config_argument(parser: argparse.ArgumentParser, default: str = configs.DEFAULT) -> None:
    """`--config`. `main` collects every `--config.a.b=VALUE` in `args.overrides`."""
    parser.add_argument(
        "--config",
        default=default,
        metavar="FILE[:PRESET]",
        help="default: %(default)s; change any of its keys with --config.a.b=VALUE",
    )
    parser.set_defaults(overrides=[])


def config_from(args: argparse.Namespace) -> ConfigDict:
    """The config that the flags describe."""
    config = configs.load_config(args.config, args.overrides)
    if args.annotations:
        config.data.annotations = tuple(args.annotations)
    if args.images:
        config.data.images = args.images
    return config
