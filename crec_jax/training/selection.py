"""Keeps the best weights, judged and calibrated on photos that are held out of training."""

from collections.abc import Sequence
from typing import Any

from crec_jax.evaluation.run import collect, gather_rows, read_batches
from crec_jax.inference.reading import calibrate
from crec_jax.inference.runner import Runner
from crec_jax.inference.workdir import Run
from crec_jax.training.state import TrainState
from input_pipeline.records import Record


def judge(run: Run, runner: Runner, holdout: Sequence[Record], state: TrainState) -> dict[str, Any]:
    """A checkpoint's notes. It ranks by Acc-Cf, or by Acc-Box until pairs are trained on.

    The second stage always beats the first, whose untrained head could score 50 by rejecting all.
    Ties, and runs without a holdout, go to the later step.
    """
    step, workers = int(state.step), run.config.data.workers
    knows_pairs = step > run.stage_steps[0] and run.config.train.counterfactuals
    calibration, scores, score = run.calibration, {}, 0.0
    if holdout:
        batches = list(read_batches(runner, state.averaged_weights(), holdout, workers))
        readings = gather_rows({row: x for batch in batches for row, x in batch.items()})
        calibration = calibrate(readings, holdout, calibration, bool(knows_pairs))
        accuracies = collect(holdout, batches, calibration).accuracies
        assert accuracies is not None
        scores = accuracies.figures()
        has_pairs = any(row.is_counterfactual for row in holdout)
        score = scores.get("acc_cf" if knows_pairs and has_pairs else "acc_box", 0.0)
    rank = [int(knows_pairs), score, step]
    return {"rank": rank, "calibration": calibration._asdict(), "holdout": scores}
