"""Trains a config once for each setting of a sweep and each seed, and compares the runs."""

import argparse
import logging
import posixpath
import re

import jax
from etils import epath

from crec_jax import config as configs
from crec_jax import devices, memory
from crec_jax.commands import flags
from crec_jax.commands.overwrite import protect_outputs
from input_pipeline.errors import InputError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    add = parser.add_argument
    flags.add_config_argument(parser)
    add(
        "--sweep",
        required=True,
        action="append",
        metavar="NAME|KEY=A,B",
        help="a sweep of the config file (table7, table8, table9, figure5), or a key's values",
    )
    add("--workdir", required=True, metavar="DIR", help="gets a workdir for each run")
    add("--seeds", type=int, default=1, metavar="N", help="from config.seed on (default: 1)")
    add("--only", type=int, metavar="I", help="train run I alone, from 0, as in a Slurm job array")
    flags.add_data_arguments(parser)
    devices.add_cluster_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Trains or resumes each run in turn. Every run's config is checked first.

    Args:
        args: The parsed flags.

    Raises:
        InputError: The sweep or one of its configs is faulty, or a run fails.
    """
    if args.seeds < 1:
        raise InputError(f"--seeds is {args.seeds}; it must be at least 1.")
    if len(args.sweep) > 1:
        raise InputError(
            "--sweep is given twice. To vary several keys, add a `get_sweep` to your config file."
        )
    # A run keeps its folder if further values have since moved it in the sweep.
    folders = sorted((x.name for x in epath.Path(args.workdir).glob("[0-9][0-9]_*")), reverse=True)
    earlier = {folder.partition("_")[2]: folder for folder in folders}
    runs = {}
    for number, changes in enumerate(configs.load_sweep(args.config, args.sweep[0])):
        for offset in range(args.seeds):
            config = flags.config_from(args)
            configs.apply_overrides(config, changes)
            config.seed += offset
            name = re.sub(r"[^\w.=,+-]", "_", ",".join([*changes, f"seed={config.seed}"]))
            # The number keeps the order when a shell lists the folders for `compare`.
            folder = earlier.get(name, f"{number:02d}_{name}")
            runs[posixpath.join(args.workdir, folder)] = config
    if args.only is not None and not 0 <= args.only < len(runs):
        raise InputError(f"--only is {args.only}; this sweep has runs 0 to {len(runs) - 1}.")
    devices.join_cluster(args)
    devices.cache_compiles()
    from crec_jax.evaluation import compare, compare_layouts
    from crec_jax.models.parts import build_part
    from crec_jax.training.loop import train_and_evaluate
    from crec_jax.training.plan import batch_layout

    for config in runs.values():
        batch_layout(config)
        if config.family == "grid":
            build_part("fusion", config.model)  # This refuses an unknown name.
    is_evaluated = False
    for index, (workdir, config) in enumerate(runs.items()):
        if args.only in (None, index):
            logger.info("Run %d of %d (--only=%d): %s", index + 1, len(runs), index, workdir)
            with protect_outputs("train", argparse.Namespace(workdir=workdir)):
                is_evaluated = bool(train_and_evaluate(config, workdir))
            jax.clear_caches()  # The compiled programs hold the run's frozen models.
            memory.release_memory()
    if is_evaluated and args.only is None and jax.process_index() == 0:
        lines = compare.compare(compare.read_evaluations(list(runs)), means_only=args.seeds > 1)
        print(compare_layouts.table(lines).text())
