"""Keeps the best weights, judged and calibrated on photos that are held out of training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from crec_jax.evaluation.calibration import Calibration
from crec_jax.evaluation.metrics import accuracies, outcomes
from crec_jax.evaluation.predictions import predict_records
from crec_jax.inference import Runner
from crec_jax.training.checkpoints import Checkpoint, Checkpoints
from crec_jax.training.state import TrainState, state_from_arrays
from crec_jax.workdir import Run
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


class BestKeeper:
    """`best/`, which is written after the checkpoint that it comes from."""

    def __init__(self, directory: epath.Path) -> None:
        self._saved = Checkpoints(directory, keep=1)
        self.best = self._saved.newest()

    def offer(self, checkpoint: Checkpoint) -> None:
        """Saves the checkpoint's averaged weights if `judge` ranked it above all before it."""
        step, arrays, notes = checkpoint
        if notes.get("rank", []) > (self.best.notes["rank"] if self.best else []):
            self.best = Checkpoint(step, state_from_arrays(arrays).averaged_weights(), notes)
            self._saved.save(self.best)
