"""Every figure of a split, with its interval. docs/evaluate.md defines them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from crec_jax.evaluation.answered import Answered
from crec_jax.evaluation.metrics import Flags, Outcomes, hits
from crec_jax.reporting.bootstrap import Bootstrap
from input_pipeline.records import AttributeType, Record

Scores = dict[str, Any]  # As in results.json.


class Decisions(NamedTuple):
    """What a method, the model or a baseline, makes of each row."""

    score: Float[np.ndarray, " R"]  # Higher for a likelier match.
    is_found: Flags
    is_boxed: Flags | None = None  # None for a method that gives no box.
    is_named: Flags | None = None  # None for one that names no word.

    @classmethod
    def of(cls, split: Answered) -> Self:
        """The model's own, made without knowing the edited word."""
        return cls(
            split.probability, split.outcomes.is_found, split.outcomes.is_boxed, split.is_named
        )


class Scorer:
    """Scores any method on one split's rows."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.is_true = np.array([not row.is_counterfactual for row in records])
        self.has_edited_word = np.array([row.attribute_index is not None for row in records])
        self._types = np.array([row.attribute_type or 0 for row in records])
        self._partner = _partners(records)
        self._bootstrap = Bootstrap([row.photo for row in records])

    def score(self, method: Decisions, where: Flags | bool = True) -> Scores:
        """The figures over the rows that `where` picks. One that is undefined there is None."""
        is_true, is_found, partner = self.is_true, method.is_found, self._partner
        is_paired, nowhere = partner >= 0, np.zeros_like(is_true)
        is_boxed = nowhere if method.is_boxed is None else method.is_boxed
        above = np.greater(method.score[partner], method.score)
        ties = np.equal(method.score[partner], method.score)
        shares: dict[str, tuple[np.ndarray, Flags]] = {
            **hits(Outcomes(~is_true, is_boxed, is_found)),
            "pair_accuracy": (is_found[partner] & ~is_found, is_paired),
            "pair_ranking": (above + ties / 2, is_paired),
            "no_target_accuracy": (~is_found, ~is_true),
            "target_accuracy": (is_found, is_true),
            "word_accuracy": (nowhere, nowhere),
        }
        if method.is_named is not None:
            shares["word_accuracy"] = (method.is_named, ~is_true & ~is_found & self.has_edited_word)
        if method.is_boxed is None:
            shares["acc_box"] = shares["acc_cf"] = (nowhere, nowhere)
        estimates = {
            name: self._bootstrap.mean(100.0 * values, counts & where)
            for name, (values, counts) in shares.items()
        }
        estimates["auroc"] = self._bootstrap.auroc(method.score, is_true, where)
        return {
            "count": estimates["acc_cls"].rows,
            **{name: estimate.value for name, estimate in estimates.items()},
            "intervals": {name: x.interval and list(x.interval) for name, x in estimates.items()},
            "counts": {name: estimate.rows for name, estimate in estimates.items()},
        }

    def by_attribute(self, method: Decisions) -> dict[str, Scores]:
        """The figures for each type of edited word that the split has."""
        return {
            kind.name.lower(): self.score(method, self._types == kind)
            for kind in AttributeType
            if kind in self._types
        }


def with_edited_word(split: Answered) -> Decisions:
    """The paper's protocol: the model is told which word to check, and is not calibrated.

    Where it can't read that word, unknown or cut off, it answers as if it hadn't been told.
    """
    found = split.predictions
    logit = found.logit.copy()
    for row, record in enumerate(split.records):
        place = record.attribute_index
        is_read = place is not None and found.word_mask[row, place : place + 1].any()
        if is_read and np.isfinite(logit[row]):  # It is infinite for a blank photo.
            logit[row] = found.word_logits[row, place]
    return Decisions(-logit, logit <= 0, split.outcomes.is_boxed)


def _partners(records: Sequence[Record]) -> Int[np.ndarray, " R"]:
    """For each counterfactual, the row of its true query, in whatever order they come; else -1."""
    # Equal queries on a photo get equal answers, so any of their rows will do.
    true_rows = {(row.photo, row.query): index for index, row in enumerate(records) if row.box}
    return np.array(
        [
            true_rows.get((row.photo, row.counterparts[0]), -1)
            if row.is_counterfactual and row.counterparts
            else -1
            for row in records
        ]
    )
