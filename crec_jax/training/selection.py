"""Keeps the best weights, judged and calibrated on photos that are held out of training."""

import numpy as np

from crec_jax.evaluation.calibration import Calibration
from crec_jax.evaluation.metrics import accuracies, outcomes
from crec_jax.evaluation.predictions import predict_records
from crec_jax.inference import Runner
from crec_jax.training.checkpoints import Checkpoint, Checkpoints
from crec_jax.training.state import Weights
from crec_jax.workdir import Workdir
from input_pipeline.records import Record


class BestKeeper:
    """Ranks by Acc-Cf, or by Acc-Box until counterfactuals are trained on; with no holdout, by step.

    The second stage always beats the first, whose untrained head could score 50 by rejecting all.
    """

    def __init__(
        self, workdir: Workdir, runner: Runner, holdout: list[Record], workers: int
    ) -> None:
        self._runner, self._holdout, self._workers = runner, holdout, workers
        self._checkpoints = Checkpoints(workdir.best, keep=1)
        best = self._checkpoints.newest()
        self._rank = best.notes["rank"] if best else []

    def consider(self, step: int, weights: Weights, knows_pairs: bool) -> dict[str, float]:
        """Saves the weights if they are the best so far, and gives their scores for the log."""
        calibration, scores, score = Calibration(), {}, float(step)
        if rows := self._holdout:
            predictions = predict_records(self._runner, weights, rows, self._workers)
            labels = np.array([row.is_counterfactual for row in rows])
            if knows_pairs:
                calibration = Calibration.fit(predictions.logit, labels)
            found = accuracies(outcomes(rows, predictions, calibration))
            scores = {name: value for name, value in found.items() if value is not None}
            score = scores.get("acc_cf" if knows_pairs and labels.any() else "acc_box", 0.0)
        if (rank := [int(knows_pairs), score, step]) > self._rank:
            notes = {"rank": rank, "calibration": calibration._asdict(), "holdout": scores}
            self._checkpoints.save(Checkpoint(step, weights, notes))
            self._rank = rank
        return {f"holdout_{name}": value for name, value in scores.items()}
