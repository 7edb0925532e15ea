"""Works out what a run will do, and refuses a faulty one before anything is written or compiled."""

import dataclasses
import hashlib
import json
import logging
import zlib
from collections.abc import Mapping

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from crec_jax.config import flat_config, with_fine_tuning_defaults
from crec_jax.training.task import Task, create_task
from crec_jax.weights import Weights
from crec_jax.workdir import migrate
from crec_jax.workdir.checkpoints import Checkpoint, Checkpoints
from crec_jax.workdir.code import UNKNOWN_CODE, this_code
from crec_jax.workdir.run import Run, Workdir
from input_pipeline.dataset import portable_key
from input_pipeline.errors import InputError
from input_pipeline.files import is_remote
from input_pipeline.leakage import training_keys
from input_pipeline.loader import Layout
from input_pipeline.records import Photo

logger = logging.getLogger(__name__)

# The keys that may differ between hosts. Files may move, since the data has a fingerprint.
_LOCAL = ("data.annotations", "data.images", "data.columns", "data.workers", "train.profile_steps")
# The keys that may differ when a run resumes.
_MAY_CHANGE = (
    *_LOCAL, "dtype", "scenes.val", "train.num_steps", "train.min_steps", "train.epochs",
    "train.log_every", "train.checkpoint_every", "train.keep_checkpoints", "eval.",
    "photos.verifier", "photos.reader",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run that has passed its checks."""

    run: Run
    task: Task
    resumed: Checkpoint | None
    inherited: Weights | None  # The weights of `init_from`, for a new run.
    training_photos: set[str]  # The keys of the training, held-out and `init_from` photos.

    @property
    def start(self) -> int:
        """The number of finished steps."""
        return self.resumed.step if self.resumed else 0

    @property
    def total(self) -> int:
        """The number of steps in both stages."""
        return sum(self.run.stage_steps)


def plan_run(config: ConfigDict, workdir: Workdir) -> Plan:
    """Checks a run, and decides where it starts. Every host calls this.

    Args:
        config: A complete config.
        workdir: The run's folder, which is only read.

    Returns:
        A plan that starts from the workdir's checkpoint, else from `init_from`, else from scratch.

    Raises:
        InputError: The config or the data is faulty, or differs from that of the run that resumes
            or of another host.
    """
    layout = batch_layout(config)
    stored = _run_to_resume(workdir)
    parent = _parent(config) if config.init_from and not stored else None
    if earlier := (parent.read_run() if parent else stored):
        config = migrate.keep_photos_preset(config, earlier.config)
        config = with_fine_tuning_defaults(config, earlier.config)
    if stored:
        fixed = [key for key in stored.predates if not key.startswith(_MAY_CHANGE)]
        config = migrate.keep_predated_keys(config, stored.config, fixed)
        _check_same_config(config, stored.config, workdir)
    logger.info("Reading the data, and checking its photos.")
    task = create_task(config, layout, stored)
    run = Run(config, task.stage_steps, task.data_fingerprint)
    photos_fingerprint = _photos_fingerprint(task.train_digests)
    own_photos = {**task.train_digests, **task.holdout_digests}
    resumed, inherited, earlier_photos = None, None, set()
    if stored:
        _check_same_data(stored, task.data_fingerprint, photos_fingerprint, workdir)
        resumed = _newest_checkpoint(workdir)
        lengths = extended(task.stage_steps, stored.stage_steps, resumed.step)
        run = stored._replace(config=config, stage_steps=lengths)
        # Hashes take the place of the file names that an earlier format listed.
        names = set(map(portable_key, own_photos))
        earlier_photos = (workdir.read_training_photos() or set()) - names
    elif parent and earlier:
        step, inherited, metadata = parent.read_best()
        calibration = metadata.get("calibration", {})
        run = run._replace(calibration=calibration, parent_can_reject=earlier.can_reject(step))
        earlier_photos = parent.read_training_photos() or set()
    logger.info("Preparing the model.")
    task.build_model(workdir if stored else None, parent)
    if resumed:
        workdir.check_vocabulary(resumed.ema_weights())
    _check_hosts_agree(run, resumed.step if resumed else 0, workdir)
    is_finished = resumed and resumed.step >= sum(run.stage_steps)
    code = this_code(config.model.fusion, config.model.backbone)
    if not is_finished and code["source"] not in [each["source"] for each in run.code]:
        earlier_code = run.code or ((UNKNOWN_CODE,) if resumed else ())
        run = run._replace(code=(*earlier_code, code))
    run = run._replace(
        photos_fingerprint=photos_fingerprint,
        base_revision=task.base_revision,
        has_false_queries=task.has_false_queries,
    )
    return Plan(run, task, resumed, inherited, earlier_photos | training_keys(own_photos))


def batch_layout(config: ConfigDict) -> Layout:
    """Divides the global batch among hosts and devices, in whole photos.

    Args:
        config: Gives the batch size and the number of queries on each photo.

    Returns:
        The layout for this host.

    Raises:
        InputError: The batch doesn't divide evenly.
    """
    size, queries = config.train.batch_size, config.train.queries_per_photo
    devices = jax.device_count()
    if size % (unit := queries * devices):
        raise InputError(
            f"config.train.batch_size is {size}, which doesn't divide over {devices} device(s) "
            f"with {queries} queries per photo. "
            f"Use a multiple of {unit}, such as {-(-size // unit) * unit}."
        )
    return Layout(
        size // queries, jax.local_device_count(), jax.process_index(), jax.process_count()
    )


def extended(wanted: tuple[int, int], stored: tuple[int, int], done: int) -> tuple[int, int]:
    """Changes the length of a run that resumes. Finished steps stay in their stage.

    Args:
        wanted: The length of both stages that the config now asks for.
        stored: Their length so far.
        done: The number of finished steps.

    Returns:
        The new length of both stages.

    Raises:
        InputError: The config asks for fewer steps than are finished.
    """
    total = sum(wanted)
    if total < done:
        raise InputError(
            f"This workdir is at step {done}, past the {total} that the config asks for. "
            f"Give --config.train.num_steps={done} or more, or a new --workdir."
        )
    if total == sum(stored):
        return stored
    first = stored[0] if done > stored[0] else max(wanted[0], done)
    return first, total - first


def _run_to_resume(workdir: Workdir) -> Run | None:
    """Returns the stored run if it has a checkpoint. One without any starts afresh."""
    if not is_remote(workdir.path) and workdir.path.exists() and not workdir.path.is_dir():
        raise InputError(f"--workdir {workdir.path} is a file; expected a folder.")
    has_checkpoints = bool(Checkpoints(workdir.checkpoints).steps())
    # Reading it also refuses a folder whose config.json is another program's.
    stored = workdir.read_run() if workdir.holds_run() or has_checkpoints else None
    if not has_checkpoints and Checkpoints(workdir.best).steps():
        raise InputError(
            f"{workdir.path} holds a trained model but no checkpoint to resume from. "
            f"To go on from it, give a new --workdir and --config.init_from={workdir.path}."
        )
    return stored if has_checkpoints else None


def _photos_fingerprint(digests: Mapping[Photo, str]) -> str:
    """Sums a hash of each photo's name and content, so that their order doesn't matter."""
    entries = (f"{portable_key(photo)} {digest}".encode() for photo, digest in digests.items())
    hashes = b"".join(hashlib.sha256(entry).digest()[:8] for entry in entries)
    return np.frombuffer(hashes, "<u4").reshape(-1, 2).sum(0, np.uint32).tobytes().hex()


def _check_same_config(config: ConfigDict, stored: ConfigDict, workdir: Workdir) -> None:
    """Refuses to resume with another config, naming the keys."""
    now, before = flat_config(json.loads(config.to_json())), flat_config(stored)
    changes = [
        f"\n  config.{key}: {before.get(key)!r} there, {now.get(key)!r} now"
        for key in now | before
        if now.get(key) != before.get(key) and not key.startswith(_MAY_CHANGE)
    ]
    if changes:
        raise InputError(
            f"{workdir.path} holds a run with another config:{''.join(changes)}\n"
            "Resume it with those values, or choose a new --workdir."
        )


def _check_same_data(stored: Run, rows: str, photos: str, workdir: Workdir) -> None:
    """Refuses to resume if the fingerprint of the rows or of the photos has changed."""
    if stored.data_fingerprint != rows:
        raise InputError(
            f"{workdir.path} was trained on other rows than these annotations hold. Give the same "
            f"files in the same order, or a new --workdir with --config.init_from={workdir.path}. "
            "If the files are unchanged, this release reads them differently than the one that "
            "began the run; see docs/changelog.md."
        )
    if stored.photos_fingerprint not in ("", photos):
        raise InputError(
            f"{workdir.path} was trained on other photos under these names. Give the same files, "
            f"or a new --workdir with --config.init_from={workdir.path}."
        )


def _newest_checkpoint(workdir: Workdir) -> Checkpoint:
    if newest := Checkpoints(workdir.checkpoints).newest():
        return newest
    raise InputError(
        f"No checkpoint in {workdir.checkpoints} can be read. Give a new --workdir, with "
        f"--config.init_from={workdir.path} to start from this one's best weights."
    )


def _parent(config: ConfigDict) -> Workdir:
    parent = Workdir.named(config.init_from)
    if (theirs := parent.read_run().config).family != config.family:
        preset = f":{theirs.preset}" if theirs.preset else ""
        raise InputError(
            f"config.init_from names a {theirs.family!r} model, and this config is for a "
            f"{config.family!r} one. Use --config=configs/crec.py{preset}."
        )
    return parent


def _check_hosts_agree(run: Run, step: int, workdir: Workdir) -> None:
    """This is also a barrier: past it, every host has passed its checks and read the workdir."""
    shared = {k: x for k, x in flat_config(run.config).items() if k not in _LOCAL}
    digest = zlib.crc32(repr((shared, run.stage_steps, run.data_fingerprint)).encode())
    steps, digests = multihost_utils.process_allgather(np.array([step, digest], np.uint32)).T
    if len(set(steps)) > 1:
        raise InputError(
            f"The hosts found different checkpoints in {workdir.path}: steps {steps.tolist()}. "
            "The workdir must be in a bucket, or on a disk that they share."
        )
    if len(set(digests)) > 1:
        raise InputError("The hosts differ in their config or data. Run the same command on each.")
