"""The training loop."""

import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from crec_jax.errors import Preempted
from crec_jax.evaluation.run import Results, evaluate
from crec_jax.inference import Runner
from crec_jax.training.checkpoints import Checkpoint, Checkpoints
from crec_jax.training.logs import RunLog
from crec_jax.training.packing import pack_state, unpack_state
from crec_jax.training.plan import Plan, plan_run
from crec_jax.training.preemption import stop_requests
from crec_jax.training.selection import BestKeeper
from crec_jax.training.state import (
    TrainState,
    flatten,
    initial_state,
    initial_weights,
    nest,
    state_from_arrays,
    state_to_arrays,
)
from crec_jax.training.step import make_train_step
from crec_jax.workdir import PathLike, TrainedModel, Workdir
from input_pipeline import loader
from input_pipeline.errors import InputError

logger = logging.getLogger(__name__)


def train_and_evaluate(config: ConfigDict, workdir: PathLike) -> Results:
    """Trains or resumes both stages, then evaluates the best weights on every other split."""
    directory = Workdir(workdir)
    plan = plan_run(config, directory)
    batches = _batches(plan)
    state = _first_state(plan, batches)
    multihost_utils.assert_equal(state.step, "The hosts found different checkpoints.")
    if jax.process_index() == 0:  # That was a barrier: every host has passed its checks.
        plan.family.save(directory.path)
        directory.write_run(plan.run)
    logger.info(
        "Training %s weights on %s rows, %d + %d steps, on %d %s device(s), in %s.%s",
        f"{sum(x.size for x in state.params.values()):,}",
        f"{len(plan.dataset.train):,}",
        *plan.run.stage_steps,
        jax.device_count(),
        jax.default_backend(),
        directory.path,
        f" Resuming after step {state.step}." if plan.resumed else " The first step compiles.",
    )
    runner = Runner(plan.family, config.eval.photos_per_device, config.eval.queries_per_device)
    _train(plan, directory, state, batches, runner)
    return evaluate(
        TrainedModel.load(directory.path), plan.dataset.evaluation, directory.path, runner=runner
    )


def _train(plan: Plan, directory: Workdir, first: TrainState, batches: Any, runner: Runner) -> None:
    config, (boundary, _) = plan.run.config, plan.run.stage_steps
    start, total = int(first.step), sum(plan.run.stage_steps)
    train_step, state = make_train_step(plan.family, config, first), pack_state(first)
    stage_steps = np.array(plan.run.stage_steps, np.int32)
    checkpoints = Checkpoints(directory.checkpoints, config.train.keep_checkpoints)
    best = BestKeeper(directory, runner, plan.dataset.holdout, config.data.workers)
    with (
        stop_requests(start) as must_stop,
        RunLog(directory.path, start, total, config.train.batch_size) as log,
        loader.stream(batches, range(start, total), config.data.workers) as stream,
    ):
        for step, batch in enumerate(_profiled(log.watch(stream), config, directory), start + 1):
            state, scalars = train_step(state, batch, stage_steps)
            is_stopping = must_stop(step) and step < total
            is_scored = step % config.train.checkpoint_every == 0 or step in (boundary, total)
            is_logged = step % config.train.log_every == 0 or is_scored
            if not (is_logged or is_stopping):
                continue  # Without waiting for the devices.
            if diverged_at := int(state.diverged_at):
                log.flush()
                raise InputError(
                    f"The loss became non-finite at step {diverged_at}, and nothing after that was "
                    "saved. Try a lower config.optimizer.learning_rate in a new workdir."
                )
            row = {name: float(x) for name, x in jax.device_get(scalars).items()}
            row |= {"stage": 1 + (step > boundary), **log.speed(step)}
            saved = unpack_state(state, first) if is_scored or is_stopping else None
            if saved and is_scored:
                knows_pairs = step > boundary and config.train.counterfactuals
                row |= best.consider(step, saved.averaged_weights(), knows_pairs)
            if is_logged:
                log.record(step, row)
            if saved:  # Last, so that a restart from this step has nothing left to redo.
                log.flush()
                checkpoints.save(Checkpoint(step, state_to_arrays(saved), {}))
            if is_stopping:
                raise Preempted(f"Saved step {step}. The same command resumes the run.")


def _batches(plan: Plan) -> Any:
    """A picklable function from a step to this host's batch."""
    config, rows = plan.run.config, plan.dataset.train
    queries = dict.fromkeys(query for row in rows for query in (row.query, *row.counterparts))
    plan.family.prepare(list(dict.fromkeys(row.photo for row in rows)), list(queries))
    stages = [
        loader.TrainingBatches(
            stage, plan.family.featurizer, plan.layout, config.data.negatives, config.seed + index
        )
        if steps
        else None
        for index, (stage, steps) in enumerate(zip(plan.stages, plan.run.stage_steps, strict=True))
    ]
    return functools.partial(loader.batch_of_run, stages, plan.run.stage_steps[0])


def _first_state(plan: Plan, batches: Any) -> TrainState:
    if plan.resumed:
        return state_from_arrays(plan.resumed.arrays)
    batch = batches(0)
    photo, query = jax.tree.map(lambda x: x[0, :1], (batch.photo, batch.query))
    weights = initial_weights(plan.family, photo, query, plan.run.config.seed, plan.inherited)
    if plan.inherited is None:
        weights = flatten(plan.family.load_pretrained(nest(weights)))
    return initial_state(plan.family, weights)


def _profiled(batches: Iterator[Any], config: ConfigDict, directory: Workdir) -> Iterator[Any]:
    """Traces `profile_steps` steps, after three that warm up."""
    yield from itertools.islice(batches, 3)
    if config.train.profile_steps and jax.process_index() == 0:
        with jax.profiler.trace(str(directory.path)):
            yield from itertools.islice(batches, config.train.profile_steps)
            jax.block_until_ready(jax.live_arrays())
    yield from batches
