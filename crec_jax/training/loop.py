"""The training loop."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from crec_jax import memory
from crec_jax.config import with_defaults
from crec_jax.errors import Preempted
from crec_jax.evaluation.run import Results
from crec_jax.training.logs import MetricsCallback, RunLog
from crec_jax.training.plan import Plan, plan_run
from crec_jax.training.preemption import stop_requests
from crec_jax.training.state import (
    TrainState,
    first_state,
    replicate,
    state_from_arrays,
    state_to_arrays,
)
from crec_jax.training.step import make_train_step
from crec_jax.workdir.checkpoints import Checkpoint
from crec_jax.workdir.lock import in_use, lock_workdir
from crec_jax.workdir.run import PathLike, Workdir
from crec_jax.workdir.saver import Saver
from input_pipeline import loader
from input_pipeline.errors import InputError
from input_pipeline.transient import transient_errors

logger = logging.getLogger(__name__)

_STEPS_BEFORE_PROFILING = 3  # These compile the step and fill the loader's queue.


@transient_errors()
def train_and_evaluate(
    config: ConfigDict, workdir: PathLike, on_metrics: MetricsCallback | None = None
) -> Results:
    """Trains or resumes both stages, then evaluates the best weights on every other split.

    Args:
        config: The run's config. Any key that it lacks takes the default of its preset.
        workdir: A local folder or a gs:// path. If it holds a checkpoint, the run resumes.
        on_metrics: Is called on host 0 with the step and the values of each new row of
            `metrics.jsonl`, such as "loss" and "holdout_acc_cf".

    Returns:
        The scores of each evaluation split. An LVLM's adapter gives none; `diagnose` measures it.

    Raises:
        InputError: The config, the data or the workdir is faulty, a read or a save failed, or the
            loss became non-finite. The checkpoints are kept.
        Preempted: A signal stopped the run, after it had saved. The same call resumes it.
    """
    directory = Workdir(workdir)
    progress = directory.progress()
    plan = plan_run(with_defaults(config), directory)
    if has_steps := plan.start < plan.total:
        batches = plan.task.batches(plan.run)
        state = replicate(_first_state(plan, batches))
    # Locking creates the folder, so it waits until nothing is left to refuse.
    with _locked(directory, progress) as check_lock:
        saver = Saver(directory, plan.run.config.train.keep_checkpoints, plan.resumed, check_lock)
        if has_steps:
            _begin(plan, directory, state)
            try:
                run_steps(plan, directory, state, batches, saver, on_metrics)
            finally:
                saver.wait()
        else:
            logger.info("%s has finished its %d steps.", directory.path, plan.total)
        return plan.task.finish(plan.run, directory, saver.best)


def run_steps(
    plan: Plan,
    directory: Workdir,
    state: TrainState,
    batches: Any,
    saver: Saver,
    on_metrics: MetricsCallback | None,
) -> None:
    """Trains to the run's last step, and logs, validates and saves on the way.

    Args:
        plan: The run and its task.
        directory: The workdir, which this process has locked.
        state: The replicated state after `plan.start` steps.
        batches: A function from the number of finished steps to this host's batch.
        saver: Writes the checkpoints.
        on_metrics: As for `train_and_evaluate`.

    Raises:
        InputError: A read or a save failed, or the run diverged.
        Preempted: A signal stopped the run.
    """
    task, config, (boundary, _) = plan.task, plan.run.config, plan.run.stage_steps
    start, total = plan.start, plan.total
    train_step = make_train_step(task.loss_fn, config)
    stage_steps = np.array(plan.run.stage_steps, np.int32)
    vocabulary = directory.vocabulary_metadata() if jax.process_index() == 0 else {}
    with (
        stop_requests(start) as must_stop,
        RunLog(
            directory.path, start, total, config.train.batch_size, str(config), on_metrics
        ) as log,
        loader.stream(batches, range(start, total), config.data.workers) as stream,
    ):
        if must_stop(start):
            raise Preempted("Stopped before training. The same command resumes the run.")
        for step, batch in enumerate(_profiled(log.watch(stream), config, directory), start + 1):
            state, scalars = train_step(state, batch, stage_steps, task.frozen_inputs)
            if step == start + 1:
                memory.release_memory()
            saver.check()
            is_stopping = must_stop(step) and step < total
            is_validated = step % config.train.checkpoint_every == 0 or step in (boundary, total)
            is_logged = step % config.train.log_every == 0 or is_validated
            if not (is_logged or is_stopping):
                continue  # The next step is dispatched without waiting for the devices.
            row = {name: float(x) for name, x in jax.device_get(scalars).items()}
            row |= {"stage": 1 + (step > boundary), **log.speed(step)}
            # This copies. On a CPU, a view would keep the next step from reusing the buffers.
            saved = jax.tree.map(np.array, state) if is_validated or is_stopping else None
            _check_finite(int(state.diverged_at), saved, log)
            metadata: dict[str, Any] = {}
            samples = None
            if saved and is_validated:
                metadata, samples = task.validate(plan.run, step, saved.averaged_weights())
                row |= {f"holdout_{name}": x for name, x in metadata.get("holdout", {}).items()}
            if is_logged:
                log.record(step, row, samples)
            if saved:
                checkpoint = Checkpoint(step, state_to_arrays(saved), metadata | vocabulary)
                saver.start(checkpoint, log.flush)
            if is_stopping:
                saver.wait()
                multihost_utils.sync_global_devices("saved")
                raise Preempted(f"Saved step {step}. The same command resumes the run.")
        saver.wait()  # Closing the log then retries a write that failed during the last save.


@contextlib.contextmanager
def _locked(directory: Workdir, progress: Any) -> Iterator[Callable[[], None]]:
    """Locks the workdir on host 0, unless another run has changed it since `progress` was read."""
    if jax.process_index() > 0:
        yield lambda: None
        return
    with lock_workdir(directory.path) as check:
        if directory.progress() != progress:
            raise in_use(directory.path)
        directory.remove_partial_files()
        yield check


def _begin(plan: Plan, directory: Workdir, state: TrainState) -> None:
    """Writes the files that describe the run."""
    if jax.process_index() > 0:
        return
    if not plan.resumed:
        plan.task.save(directory.path)
    directory.write_training_photos(plan.training_photos)
    directory.write_run(plan.run)
    logger.info(
        "Training %s weights on %s rows, %d + %d steps, on %d %s device(s), in %s.%s",
        f"{sum(x.size for x in state.params.arrays.values()):,}",
        f"{plan.task.num_rows:,}",
        *plan.run.stage_steps,
        jax.device_count(),
        jax.default_backend(),
        directory.path,
        f" Resuming after step {plan.start}." if plan.resumed else " The first step compiles.",
    )


def _check_finite(diverged_at: int, saved: TrainState | None, log: RunLog) -> None:
    """Stops a run that has diverged. The weights can overflow one step before the loss does."""
    if diverged_at:
        what = f"The loss became non-finite at step {diverged_at}"
    elif saved and not all(np.isfinite(x).all() for x in jax.tree.leaves(saved)):
        what = f"The weights became non-finite by step {saved.step}"
    else:
        return
    log.flush()
    raise InputError(
        f"{what}, so the run stopped without saving. The earlier checkpoints are kept. "
        "Try a lower config.optimizer.learning_rate in a new --workdir."
    )


def _first_state(plan: Plan, batches: Any) -> TrainState:
    if plan.resumed:
        return state_from_arrays(plan.run.config, plan.resumed.arrays)
    weights = plan.task.initial_weights(batches(0), plan.inherited)
    return first_state(plan.run.config, weights, plan.task.frozen_paths)


def _profiled(batches: Iterator[Any], config: ConfigDict, directory: Workdir) -> Iterator[Any]:
    """Passes batches on, and traces the steps of `train.profile_steps` of them."""
    yield from itertools.islice(batches, _STEPS_BEFORE_PROFILING)
    if config.train.profile_steps and jax.process_index() == 0:
        with jax.profiler.trace(str(directory.path)):
            yield from itertools.islice(batches, config.train.profile_steps)
            jax.block_until_ready(jax.live_arrays())
    yield from batches
