"""Platt scaling, which turns logits into probabilities that can be taken at their word."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

Column = Float[np.ndarray, " R"]
Labels = Bool[np.ndarray, " R"]

# A query without one known word has a logit below minus this, and one that wasn't understood has
# one above it. Neither says anything about the model's calibration.
_NO_LOGIT = 1e6
# Logits are clipped here before they predict whether a box is right.
_LARGEST_BOX_INPUT = 10
# With fewer held-out rows than these, three parameters would be fitted to noise.
_MIN_BOXES = 50
MIN_VERIFIED_PER_LABEL = 30
# A slope is at least this, so that a fit can't reverse the order of the model's scores.
_LEAST_SLOPE = 1e-2


class Calibration(NamedTuple):
    """The parameters of three logistic regressions. The defaults change no logit.

    Attributes:
        scale: The slope from the network's logit to the log-odds of a counterfactual.
        shift: The intercept of the same.
        box_scale: The slope from a box's logit to its log-odds of being right.
        box_doubt: The slope from the query's logit to the same.
        box_shift: The intercept of the same.
        fused_scale: Takes the place of `scale` when the verifier has seen the box.
        verifier_scale: The slope from the verifier's logit for "no" to the log-odds of a
            counterfactual. At 0, the verifier isn't asked about a phrase without an operator.
        fused_shift: Takes the place of `shift` when the verifier has seen the box.
        verifies_tuned_nouns: Whether those three were fitted on rows with the nouns that the model
            was fine-tuned on.
    """

    scale: float = 1.0
    shift: float = 0.0
    box_scale: float = 1.0
    box_doubt: float = 0.0
    box_shift: float = 0.0
    fused_scale: float = 1.0
    verifier_scale: float = 0.0
    fused_shift: float = 0.0
    verifies_tuned_nouns: bool = False

    def with_matches(self, logit: Column, is_counterfactual: Labels) -> Self:
        """Fits the probability of a match, with true and false queries weighing the same in all.

        Args:
            logit: The network's log-odds of a counterfactual, on held-out rows.
            is_counterfactual: Their labels.

        Returns:
            The new calibration, or this one if all rows have the same label.
        """
        is_read = abs(logit) < _NO_LOGIT
        logit, labels = logit[is_read], is_counterfactual[is_read]
        if labels.all() or not labels.any():
            return self
        scale, shift = _fit([logit], labels, _balanced(labels), [_LEAST_SLOPE])
        return self._replace(scale=scale, shift=shift)

    def with_verifier(self, logit: Column, yes_logit: Column, is_counterfactual: Labels) -> Self:
        """Fits the probability of a match to the network and the verifier together.

        Args:
            logit: The network's log-odds of a counterfactual, on held-out rows.
            yes_logit: The verifier's log-odds of "yes", or NaN for a row that it didn't see.
            is_counterfactual: Their labels.

        Returns:
            The new calibration, or this one if the verifier saw too few rows of either label.
        """
        is_seen = (abs(logit) < _NO_LOGIT) & ~np.isnan(yes_logit)
        labels = is_counterfactual[is_seen]
        if min(labels.sum(), (~labels).sum()) < MIN_VERIFIED_PER_LABEL:
            return self
        inputs = [logit[is_seen], -yes_logit[is_seen]]
        fused, verifier, shift = _fit(inputs, labels, _balanced(labels), [_LEAST_SLOPE, 0])
        return self._replace(
            fused_scale=fused, verifier_scale=verifier, fused_shift=shift, verifies_tuned_nouns=True
        )

    def with_boxes(self, box_logit: Column, logit: Column, is_right: Labels) -> Self:
        """Fits the probability that a box is right.

        Args:
            box_logit: The logit of the best box, on held-out true rows.
            logit: The network's log-odds of a counterfactual on those rows.
            is_right: Whether each best box is right.

        Returns:
            The new calibration, or this one if there are too few rows.
        """
        if len(is_right) < _MIN_BOXES:
            return self
        inputs = [np.clip(x, -_LARGEST_BOX_INPUT, _LARGEST_BOX_INPUT) for x in (box_logit, logit)]
        scale, doubt, shift = _fit(inputs, is_right, 1 / len(is_right), [_LEAST_SLOPE, None])
        return self._replace(box_scale=scale, box_doubt=doubt, box_shift=shift)

    def without_verifier(self) -> Self:
        """Returns the calibration under which the network alone decides a plain phrase."""
        return self._replace(verifier_scale=0.0)

    def match_probability(self, logit: float, yes_logit: float | None = None) -> float:
        """Gives the probability that something in the photo fits a phrase.

        Args:
            logit: The network's log-odds of a counterfactual.
            yes_logit: The verifier's log-odds of "yes", if it was asked.

        Returns:
            The probability. It is 0 if the network knew none of the words.
        """
        if logit <= -_NO_LOGIT:
            return 0.0
        if yes_logit is None:
            return float(special.expit(-(self.scale * logit + self.shift)))
        fused = self.fused_scale * logit - self.verifier_scale * yes_logit + self.fused_shift
        return float(special.expit(-fused))

    def box_probability(
        self, box_logit: Float[np.ndarray, " N"], logit: float
    ) -> Float[np.ndarray, " N"]:
        """Gives the probability that each box is the right one, if the phrase is true.

        Args:
            box_logit: Each box's logit.
            logit: The network's log-odds of a counterfactual.

        Returns:
            One probability for each box.
        """
        own, doubt = (
            np.asarray(x, np.float64).clip(-_LARGEST_BOX_INPUT, _LARGEST_BOX_INPUT)
            for x in (box_logit, logit)
        )
        return special.expit(self.box_scale * own + self.box_doubt * doubt + self.box_shift)


def _balanced(labels: Labels) -> Column:
    """Returns weights under which both labels count the same in all."""
    return 1 / np.where(labels, labels.sum(), (~labels).sum())


def _fit(
    inputs: list[Column], labels: Labels, weights: Column | float, least: list[float | None]
) -> list[float]:
    """Fits a logistic regression, and returns its slopes, each at least `least`, and intercept."""
    from scipy import optimize  # Importing it would take a tenth of a `predict` command's time.

    table = np.stack([*inputs, np.ones(len(labels))], -1).astype(np.float64)
    counts = np.where(labels, labels.sum(), (~labels).sum())
    # Platt's soft targets keep the fit finite when the rows separate perfectly.
    targets = np.where(labels, counts + 1, 1) / (counts + 2)

    def cross_entropy(line: np.ndarray) -> float:
        return ((np.logaddexp(0, table @ line) - targets * (table @ line)) * weights).sum()

    bounds = [(x, None) for x in (*least, None)]
    return optimize.minimize(cross_entropy, np.eye(len(bounds))[0], bounds=bounds).x.tolist()
