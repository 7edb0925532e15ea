"""The training loop."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from crec_jax.errors import Preempted
from crec_jax.evaluation.run import Results, evaluate
from crec_jax.inference.runner import Runner
from crec_jax.inference.workdir import PathLike, Run, TrainedModel, Workdir
from crec_jax.storage.checkpoints import BestKeeper, Checkpoint, Checkpoints
from crec_jax.training.logs import RunLog
from crec_jax.training.packing import pack_state, unpack_state
from crec_jax.training.plan import Plan, plan_run
from crec_jax.training.preemption import stop_requests
from crec_jax.training.selection import judge
from crec_jax.training.state import (
    TrainState,
    initial_state,
    initial_weights,
    state_from_arrays,
    state_to_arrays,
)
from crec_jax.training.step import TrainStep, make_train_step
from crec_jax.weights import flatten, nest
from input_pipeline import loader
from input_pipeline.errors import InputError

logger = logging.getLogger(__name__)


def train_and_evaluate(config: ConfigDict, workdir: PathLike) -> Results:
    """Trains or resumes both stages, then evaluates the best weights on every other split."""
    directory = Workdir(workdir)
    plan = plan_run(config, directory)
    runner = Runner(plan.family, config.eval.photos_per_device, config.eval.queries_per_device)
    keeper = BestKeeper(directory.best)
    if plan.resumed:  # The run may have died between this checkpoint and its copy in best/.
        keeper.offer(plan.resumed)
    if plan.start < plan.total:
        batches = _batches(plan)
        state = _first_state(plan, batches)
        _begin(plan, directory, state)
        step = make_train_step(plan.family, config, state)
        assess = functools.partial(judge, plan.run, runner, plan.dataset.holdout)
        run_steps(plan.run, directory, state, batches, step, assess, keeper)
    elif jax.process_index() == 0:
        directory.remove_partial_files()
        logger.info("%s has finished its %d steps. Evaluating.", directory.path, plan.total)
    if jax.process_index() > 0 and keeper.best:  # Its view of host 0's files may lag.
        model = TrainedModel.of(config, plan.family, keeper.best)
    else:
        model = directory.read_model(config, plan.family)
    return evaluate(model, plan.dataset.evaluation, directory.path, runner=runner)


def run_steps(
    run: Run,
    directory: Workdir,
    first: TrainState,
    batches: Any,
    train_step: TrainStep,
    assess: Callable[[TrainState], dict[str, Any]] | None = None,
    keeper: BestKeeper | None = None,
) -> None:
    """Steps from `first` to the run's end. `assess` gives a checkpoint's notes, for `keeper`."""
    config, (boundary, _) = run.config, run.stage_steps
    start, total = int(first.step), sum(run.stage_steps)
    state, stage_steps = pack_state(first), np.array(run.stage_steps, np.int32)
    checkpoints = Checkpoints(directory.checkpoints, config.train.keep_checkpoints)
    with (
        stop_requests(start) as must_stop,
        RunLog(directory.path, start, total, config.train.batch_size) as log,
        loader.stream(batches, range(start, total), config.data.workers) as stream,
    ):
        if must_stop(start):
            raise Preempted("Stopped before training. The same command resumes the run.")
        for step, batch in enumerate(_profiled(log.watch(stream), config, directory), start + 1):
            state, scalars = train_step(state, batch, stage_steps)
            is_stopping = must_stop(step) and step < total
            is_judged = step % config.train.checkpoint_every == 0 or step in (boundary, total)
            is_logged = step % config.train.log_every == 0 or is_judged
            if not (is_logged or is_stopping):
                continue  # Without waiting for the devices.
            row = {name: float(x) for name, x in jax.device_get(scalars).items()}
            row |= {"stage": 1 + (step > boundary), **log.speed(step)}
            saved = unpack_state(state, first) if is_judged or is_stopping else None
            _check_finite(int(state.diverged_at), saved, log)
            notes = {}
            if assess and saved and is_judged:
                notes = assess(saved)
                row |= {f"holdout_{name}": value for name, value in notes["holdout"].items()}
            if is_logged:
                log.record(step, row)
            if saved:  # In this order, a kill at any point leaves what a restart can complete.
                log.flush()
                checkpoint = Checkpoint(step, state_to_arrays(saved), notes)
                checkpoints.save(checkpoint)
                if keeper:
                    keeper.offer(checkpoint)
            if is_stopping:
                multihost_utils.sync_global_devices("saved")
                raise Preempted(f"Saved step {step}. The same command resumes the run.")


def _begin(plan: Plan, directory: Workdir, state: TrainState) -> None:
    """The first writes to the workdir, once nothing is left to refuse."""
    if jax.process_index() > 0:
        return
    directory.remove_partial_files()
    if not plan.resumed:
        plan.family.save(directory.path)
        directory.write_training_photos(plan.training_photos)
    directory.write_run(plan.run)
    logger.info(
        "Training %s weights on %s rows, %d + %d steps, on %d %s device(s), in %s.%s",
        f"{sum(x.size for x in state.params.values()):,}",
        f"{len(plan.dataset.train):,}",
        *plan.run.stage_steps,
        jax.device_count(),
        jax.default_backend(),
        directory.path,
        f" Resuming after step {plan.start}." if plan.resumed else " The first step compiles.",
    )


def _check_finite(diverged_at: int, saved: TrainState | None, log: RunLog) -> None:
    """An update can also overflow the weights, one step before the loss shows it."""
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
