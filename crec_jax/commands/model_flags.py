"""The flags that name a trained model."""

import argparse
import logging
from typing import TYPE_CHECKING

from crec_jax import config as configs
from input_pipeline.errors import InputError

if TYPE_CHECKING:
    from crec_jax.predict.loading import TrainedModel
    from crec_jax.workdir.run import Workdir

logger = logging.getLogger(__name__)

# A change to any other key would make the config disagree with the weights.
_MAY_CHANGE = (
    "dtype", "data.workers", "eval.", "scenes.val",
    "photos.owlvit", "photos.siglip", "photos.verifier", "photos.reader",
)  # fmt: skip
_LISTED = ", ".join(key + "*" * key.endswith(".") for key in _MAY_CHANGE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares `--workdir`, and `--config.a.b=VALUE` for keys that don't shape the weights."""
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="a run of train: local, gs:// or OWNER/NAME on the Hugging Face hub; default: the "
        f"model that ships with the package. --config.KEY=VALUE changes its {_LISTED}",
    )
    parser.add_argument(
        "--skip_verifier",
        action="store_true",
        help="answer with the trained network alone, unless a query needs the verifier, as a count "
        "or a negation does; this is several times as fast, and less accurate",
    )
    # This lets a train command be reused with only its first word changed.
    parser.add_argument("--config", help=argparse.SUPPRESS)
    parser.set_defaults(overrides=[])


def load(args: argparse.Namespace, workdir: "Workdir | None" = None) -> "TrainedModel":
    """Loads the model that the flags name.

    Args:
        args: The parsed flags of `add_arguments`.
        workdir: The workdir that they name, if the caller has opened it.

    Returns:
        The model, with the overrides applied to its config.

    Raises:
        InputError: The workdir is faulty, or an override doesn't fit its weights.
    """
    from crec_jax.predict.loading import TrainedModel
    from crec_jax.workdir.run import Workdir

    workdir = workdir or Workdir.named(args.workdir)
    config = workdir.read_run().config
    if args.config:
        logger.warning("--config is ignored: the config is that of %s.", workdir.path)
    before = configs.flat_config(config)
    configs.apply_overrides(config, args.overrides)
    for key, value in configs.flat_config(config).items():
        if value != before[key] and not key.startswith(_MAY_CHANGE):
            raise InputError(f"config.{key} is fixed by the workdir; only {_LISTED} can change.")
    model = TrainedModel.read(workdir, config)
    return model.without_verifier() if args.skip_verifier else model
