"""The paper's Acc-Box, Acc-Cls and Acc-Cf (section 3.2), as CLU metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from clu import metrics
from jaxtyping import Bool

from crec_jax.evaluation.calibration import Calibration
from crec_jax.evaluation.predictions import Predictions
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


def accuracies(rows: Outcomes) -> dict[str, float | None]:
    """In percent. Acc-Box is over the true queries alone, and None without any."""
    is_true = ~rows.is_counterfactual
    is_labelled = rows.is_found == is_true
    averages = {
        "acc_box": metrics.Average.from_model_output(rows.is_boxed, mask=is_true),
        "acc_cls": metrics.Average.from_model_output(is_labelled),
        "acc_cf": metrics.Average.from_model_output(
            is_labelled & (rows.is_boxed | ~is_true)
        ),  # Eq. 10.
    }
    return {
        name: 100 * float(average.total) / int(average.count) if average.count else None
        for name, average in averages.items()
    }
