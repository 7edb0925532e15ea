"""Keeps the best weights, judged and calibrated on photos that are held out of training."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from crec_jax.evaluation.metrics import accuracies, outcomes
from crec_jax.evaluation.predictions import predict_records
from crec_jax.inference.calibration import Calibration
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
        predictions = predict_records(runner, state.averaged_weights(), holdout, workers)
        labels = np.array([row.is_counterfactual for row in holdout])
        if knows_pairs and 0 < labels.sum() < len(labels):
            calibration = Calibration.fit(predictions.logit, labels)
        found = accuracies(outcomes(holdout, predictions, calibration))
        scores = {name: value for name, value in found.items() if value is not None}
        score = scores.get("acc_cf" if knows_pairs and labels.any() else "acc_box", 0.0)
    rank = [int(knows_pairs), score, step]
    return {"rank": rank, "calibration": calibration._asdict(), "holdout": scores}
