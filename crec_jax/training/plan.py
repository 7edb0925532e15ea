"""Works out what a run will do, and refuses a faulty one before anything is written or compiled."""

import dataclasses
import json
import logging

import jax
from ml_collections import ConfigDict

from crec_jax.config import flat_config
from crec_jax.data import read_records
from crec_jax.family import Family, family_class
from crec_jax.training.checkpoints import Checkpoint, Checkpoints
from crec_jax.training.state import Weights
from crec_jax.workdir import Run, TrainedModel, Workdir
from input_pipeline.dataset import Dataset, check_photos, split_records
from input_pipeline.errors import InputError
from input_pipeline.loader import Layout
from input_pipeline.stages import Stage, plan_stages

logger = logging.getLogger(__name__)

# What may differ when a run resumes. Files may move, since the data has a fingerprint.
_MAY_CHANGE = (
    "init_from", "dtype", "data.annotations", "data.images", "data.workers", "scenes.val",
    "model.backbone_weights", "train.num_steps", "train.epochs", "train.log_every",
    "train.checkpoint_every", "train.keep_checkpoints", "train.profile_steps", "eval.",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run that has passed its checks."""

    run: Run
    family: Family
    dataset: Dataset
    stages: tuple[Stage, Stage]
    layout: Layout
    resumed: Checkpoint | None
    inherited: Weights | None  # From `init_from`.


def plan_run(config: ConfigDict, workdir: Workdir) -> Plan:
    """Starts from the workdir's own checkpoint, else from `init_from`, else from scratch."""
    layout = batch_layout(config)
    stored = workdir.read_run() if workdir.holds_run() else None
    if stored:
        _check_same_config(config, stored.config, workdir)
    dataset = split_records(read_records(config), config.data.train_split, config.data.holdout)
    fingerprint = dataset.fingerprint()
    resumed = _newest_checkpoint(workdir) if stored else None
    if resumed and stored and stored.data_fingerprint != fingerprint:
        raise InputError(
            f"{workdir.path} was trained on other rows than data.annotations holds now. Give the "
            f"same files in the same order, or a new --workdir with --config.init_from={workdir.path}."
        )
    stages = plan_stages(
        dataset.train, config.train.queries_per_photo, config.train.counterfactuals
    )
    lengths = stage_steps(config, stages, layout)
    if resumed and stored:
        run = Run(config, _extended(lengths, stored.stage_steps, resumed.step), fingerprint)
        # The photos were checked when the run began, and a restart should be quick.
        return Plan(run, workdir.read_family(config), dataset, stages, layout, resumed, None)

    parent = TrainedModel.load(config.init_from) if config.init_from else None
    if parent and parent.config.family != config.family:
        preset = f":{parent.config.preset}" if parent.config.preset else ""
        raise InputError(
            f"config.init_from needs its own kind of model: --config=configs/crec.py{preset}."
        )
    family = family_class(config).create(config, dataset.train, parent.family if parent else None)
    for rows in (dataset.train, dataset.holdout, *dataset.evaluation.values()):
        check_photos(rows, layout.host, layout.hosts)
    return Plan(
        Run(config, lengths, fingerprint),
        family,
        dataset,
        stages,
        layout,
        None,
        parent.weights if parent else None,
    )


def batch_layout(config: ConfigDict) -> Layout:
    """Shares the global batch out in whole photos."""
    size, queries, devices = (
        config.train.batch_size,
        config.train.queries_per_photo,
        jax.device_count(),
    )
    if size % (unit := queries * devices):
        raise InputError(
            f"config.train.batch_size is {size}, which doesn't divide over {devices} device(s) with "
            f"{queries} queries per photo. Use a multiple of {unit}, such as {-(-size // unit) * unit}."
        )
    return Layout(
        size // queries, jax.local_device_count(), jax.process_index(), jax.process_count()
    )


def stage_steps(config: ConfigDict, stages: tuple[Stage, Stage], layout: Layout) -> tuple[int, int]:
    """The one place where epochs become steps. A stage without rows gets none."""
    first, second = (
        epochs * stage.steps_per_epoch(layout.photos)
        for epochs, stage in zip(config.train.epochs, stages, strict=True)
    )
    if not stages[0].photos or not first + second:
        raise InputError(
            "There is nothing to train on: no training row has a box, or the only stage with rows has 0 epochs."
        )
    total = config.train.num_steps or max(round(first + second), 2)
    if config.train.num_steps and first and second:
        first, second = config.train.epochs
    last = round(total * second / (first + second))
    if first and second:  # However short the run, both stages get a step.
        last = max(min(last, total - 1), 1)
    return total - last, last


def _extended(wanted: tuple[int, int], stored: tuple[int, int], done: int) -> tuple[int, int]:
    """A run's length may change, but the steps that are done stay in their stage."""
    total = sum(wanted)
    if total < done:
        raise InputError(
            f"This workdir is at step {done}, past the {total} that config.train.num_steps asks for."
        )
    if total == sum(stored):
        return stored
    first = stored[0] if done > stored[0] else max(wanted[0], done)
    return first, total - first


def _check_same_config(config: ConfigDict, stored: ConfigDict, workdir: Workdir) -> None:
    now, before = flat_config(json.loads(config.to_json())), flat_config(stored)
    changes = [
        f"\n  {key}: {before.get(key)!r} there, {now.get(key)!r} now"
        for key in now | before
        if now.get(key) != before.get(key) and not key.startswith(_MAY_CHANGE)
    ]
    if changes:
        raise InputError(
            f"{workdir.path} holds a run with another config:{''.join(changes)}\n"
            "Resume it with those values, or choose a new --workdir."
        )


def _newest_checkpoint(workdir: Workdir) -> Checkpoint | None:
    checkpoints = Checkpoints(workdir.checkpoints)
    newest = checkpoints.newest()
    if checkpoints.steps() and not newest:
        raise InputError(
            f"No checkpoint in {workdir.checkpoints} can be read. Remove that folder to start over."
        )
    return newest
