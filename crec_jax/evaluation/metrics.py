"""The paper's Acc-Box, Acc-Cls and Acc-Cf (section 3.2), as CLU metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from clu import metrics
from jaxtyping import Bool

from crec_jax.evaluation.predictions import Predictions
from crec_jax.inference.calibration import Calibration
from input_pipeline import boxes
from input_pipeline.records import Record

Flags = Bool[np.ndarray, " R"]


class Outcomes(NamedTuple):
    """What happened to each row."""

    is_counterfactual: Flags
    is_boxed: Flags  # IoU > 0.5, in the photo's own pixels.
    is_found: Flags  # The model says that something fits.


def outcomes(
    records: Sequence[Record], predictions: Predictions, calibration: Calibration
) -> Outcomes:
    """Judges the predictions, which were made without knowing the edited word."""
    truth = [record.box or (0, 0, 0, 0) for record in records]
    return Outcomes(
        is_counterfactual=np.array([record.is_counterfactual for record in records]),
        is_boxed=boxes.iou(predictions.box, truth) > 0.5,
        is_found=calibration.match_probability(predictions.logit) >= 0.5,
    )


def hits(rows: Outcomes) -> dict[str, tuple[Flags, Flags]]:
    """For each metric, which rows are right, and which rows it is taken over."""
    is_true, every = ~rows.is_counterfactual, np.ones_like(rows.is_found)
    is_labelled = rows.is_found == is_true
    return {
        "acc_box": (rows.is_boxed, is_true),
        "acc_cls": (is_labelled, every),
        "acc_cf": (is_labelled & (rows.is_boxed | ~is_true), every),  # Eq. 10.
    }


def accuracies(rows: Outcomes) -> dict[str, float | None]:
    """In percent. Acc-Box is over the true queries alone, and None without any."""
    averages = {
        name: metrics.Average.from_model_output(is_right, mask=counts)
        for name, (is_right, counts) in hits(rows).items()
    }
    return {
        name: 100 * float(average.total) / int(average.count) if average.count else None
        for name, average in averages.items()
    }
