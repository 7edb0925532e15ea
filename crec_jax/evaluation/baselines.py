"""What the model has to beat: the paper's Table 5, and two checks that it uses the photo."""

import numpy as np

from crec_jax.evaluation.metrics import Answered, Decisions
from crec_jax.reporting import text_only

THRESHOLDS = (0.01, 0.1, 0.5)  # The paper's. Fitting one on the split would flatter it.


def baselines(split: Answered) -> dict[str, Decisions]:
    """Those that the split allows: the last two need several photos, and text-only both labels."""
    rng, records = np.random.default_rng(0), split.records
    coin = rng.random(len(records))
    guess = rng.integers([len(row.query) for row in records])
    is_guessed = guess == np.array([row.attribute_index for row in records])
    methods = {"random": Decisions(coin, coin >= 0.5, is_named=is_guessed)}
    if (confidence := split.confidence) is not None:
        for threshold in THRESHOLDS:
            methods[f"confidence_{threshold}"] = Decisions(
                confidence, confidence >= threshold, split.decisions.iou
            )
    if (risk := text_only.cross_validate(records)) is not None:
        methods["text_only"] = Decisions(1 - risk, risk <= 0.5)
    if split.shuffled:
        methods["shuffled_photos"] = split.shuffled.decisions
    return methods
