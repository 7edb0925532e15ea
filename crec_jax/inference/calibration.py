"""Platt scaling: turns a model's log-odds into a probability that can be taken at its word."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float
from scipy import optimize, special

# A query without one known word gets a logit below this. There is then no evidence either way.
_NO_LOGIT = -1e6


class Calibration(NamedTuple):
    """The default changes nothing."""

    scale: float = 1.0
    shift: float = 0.0

    @classmethod
    def fit(cls, logit: Float[np.ndarray, " R"], is_counterfactual: Bool[np.ndarray, " R"]) -> Self:
        """Fits on held-out rows, with true and counterfactual queries weighing the same in all."""
        is_read = logit > _NO_LOGIT
        logit, labels = logit[is_read].astype(np.float64), is_counterfactual[is_read]
        counts = np.where(labels, labels.sum(), (~labels).sum())
        if labels.all() or not labels.any():
            return cls()
        # Platt's soft targets keep the fit finite when the rows separate perfectly.
        targets = np.where(labels, counts + 1, 1) / (counts + 2)

        def cross_entropy(line: np.ndarray) -> float:
            scaled = line[0] * logit + line[1]
            return ((np.logaddexp(0, scaled) - targets * scaled) / counts).sum()

        best = optimize.minimize(cross_entropy, [1.0, 0.0], bounds=[(1e-2, None), (None, None)])
        return cls(*map(float, best.x))

    def match_probability(self, logit: Float[np.ndarray, "*R"]) -> Float[np.ndarray, "*R"]:
        """The probability that the query fits something. It is "found" from 0.5 up."""
        probability = special.expit(-(self.scale * np.asarray(logit, np.float64) + self.shift))
        return np.where(logit > _NO_LOGIT, probability, 0.5)
