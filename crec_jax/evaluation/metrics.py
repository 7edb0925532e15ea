"""Every figure of a split, with its interval. docs/evaluate.md defines them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import flax.struct
import jax
import numpy as np
from clu import metrics
from jaxtyping import Bool, Float, Int

from crec_jax.inference.result import Result
from crec_jax.reporting.bootstrap import Bootstrap
from input_pipeline import boxes
from input_pipeline.records import AttributeType, Record

Column = Float[np.ndarray, " R"]
Flags = Bool[np.ndarray, " R"]
Scores = dict[str, Any]  # A split's entry in results.json.
Shares = dict[str, tuple[np.ndarray, Flags]]  # Each row's credit, and whether the row counts.


class Decisions(NamedTuple):
    """What a method, the model or a baseline, makes of each row. None is what it can't say."""

    score: Column  # Higher for a likelier match.
    is_found: Flags
    iou: Column | None = None  # Of its likeliest box with the true one; 0 for a counterfactual.
    is_named: Flags | None = None  # The word that it blames is the edited one.

    @classmethod
    def of(cls, records: Sequence[Record], results: Sequence[Result]) -> Self:
        """Judges a model's results, which were made without knowing the edited word."""
        rows = [
            (
                result.probability,
                result.found,
                boxes.iou(result.best_box, row.box) if row.box else 0.0,
                result.mismatch is not None and result.mismatch == edited_word(row),
            )
            for row, result in zip(records, results, strict=True)
        ]
        return cls(*map(np.array, zip(*rows, strict=True)))

    def papers_shares(self, is_true: Flags) -> Shares:
        """Acc-Box, Acc-Cls and Acc-Cf (section 3.2), row by row."""
        is_labelled, has_boxes = self.is_found == is_true, self.iou is not None
        is_boxed = np.zeros_like(is_true) if self.iou is None else self.iou > 0.5
        every = np.ones_like(is_true)
        return {
            "acc_box": (is_boxed, is_true & has_boxes),
            "acc_cls": (is_labelled, every),
            "acc_cf": (is_labelled & (is_boxed | ~is_true), every & has_boxes),  # Eq. 10.
        }


@flax.struct.dataclass
class Accuracies(metrics.Collection):
    """The one source of the paper's three figures. It is merged over batches and hosts.

    Its sums are NumPy's: they are exact, compile nothing and leave the accelerator alone.
    """

    acc_box: metrics.Average
    acc_cls: metrics.Average
    acc_cf: metrics.Average

    @classmethod
    @functools.cache
    def zero(cls) -> Self:
        """`empty`, on the host."""
        return jax.tree.map(lambda x: np.zeros(x.shape), jax.eval_shape(cls.empty))

    @classmethod
    def of(cls, method: Decisions, is_true: Flags, where: Flags | bool = True) -> Self:
        """Over the rows that `where` picks."""
        averages = {
            name: metrics.Average(100.0 * is_right[counts & where].sum(), (counts & where).sum())
            for name, (is_right, counts) in method.papers_shares(is_true).items()
        }
        return dataclasses.replace(cls.zero(), **averages)

    def figures(self) -> dict[str, float]:
        """In percent, without those that have no rows."""
        with np.errstate(invalid="ignore"):
            return {name: float(x) for name, x in self.compute().items() if not np.isnan(x)}


@dataclasses.dataclass(frozen=True)
class Answered:
    """A split with a model's answers: what the scores, the report and the exports are made from."""

    records: Sequence[Record]
    results: Sequence[Result]
    confidence: Column  # The box head's.
    told_logit: Column  # The log-odds of a counterfactual, when told the edited word.
    accuracies: Accuracies | None = None  # As the hosts added them up.
    shuffled: "Answered | None" = None  # The same queries, each asked of another photo.

    @functools.cached_property
    def decisions(self) -> Decisions:
        """The results, judged."""
        return Decisions.of(self.records, self.results)

    def scores(self, baselines: Mapping[str, Decisions] | None = None) -> Scores:
        """The split's entry in `results.json`."""
        scorer, own = Scorer(self.records), self.decisions
        scores = scorer.score(own, accuracies=self.accuracies)
        scores["photos"] = len({row.photo for row in self.records})
        # The paper's protocol, which has no calibration.
        told = Decisions(-self.told_logit, self.told_logit <= 0, own.iou)
        is_told = scorer.has_edited_word
        scores["edited_word_given"] = scorer.score(told, is_told) if is_told.any() else None
        types = np.array([row.attribute_type or 0 for row in self.records])
        scores["by_attribute"] = {
            kind.name.lower(): scorer.score(own, types == kind)
            for kind in AttributeType
            if kind in types
        }
        if baselines:
            scores["baselines"] = {name: scorer.score(each) for name, each in baselines.items()}
        return scores


class Scorer:
    """Scores any method on one split's rows."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.is_true = true_rows(records)
        self.has_edited_word = np.array([row.attribute_index is not None for row in records])
        self._partner = _partners(records)
        self._bootstrap = Bootstrap([row.photo for row in records])

    def shares(self, method: Decisions) -> Shares:
        """Every figure that is a mean over rows. One that the method can't have counts no row."""
        is_true, is_found, partner = self.is_true, method.is_found, self._partner
        is_paired, nowhere = partner >= 0, np.zeros_like(is_true)
        above = np.greater(method.score[partner], method.score)
        ties = np.equal(method.score[partner], method.score)
        shares: Shares = {
            **method.papers_shares(is_true),
            "pair_accuracy": (is_found[partner] & ~is_found, is_paired),
            "pair_ranking": (above + ties / 2, is_paired),
            "no_target_accuracy": (~is_found, ~is_true),
            "target_accuracy": (is_found, is_true),
            "word_accuracy": (nowhere, nowhere),
        }
        if method.is_named is not None:
            shares["word_accuracy"] = (method.is_named, ~is_true & ~is_found & self.has_edited_word)
        return shares

    def score(
        self, method: Decisions, where: Flags | bool = True, accuracies: Accuracies | None = None
    ) -> Scores:
        """The figures over the rows that `where` picks. One that is undefined there is None."""
        estimates = {
            name: self._bootstrap.mean(100.0 * values, counts & where)
            for name, (values, counts) in self.shares(method).items()
        }
        estimates["auroc"] = self._bootstrap.auroc(method.score, self.is_true, where)
        papers = (accuracies or Accuracies.of(method, self.is_true, where)).figures()
        return {
            "count": estimates["acc_cls"].rows,
            **{name: papers.get(name, estimate.value) for name, estimate in estimates.items()},
            "intervals": {name: x.interval and list(x.interval) for name, x in estimates.items()},
            "counts": {name: estimate.rows for name, estimate in estimates.items()},
        }


def true_rows(records: Sequence[Record]) -> Flags:
    """Whether something fits each query."""
    return np.array([not row.is_counterfactual for row in records])


def edited_word(row: Record) -> str | None:
    """The word in which the row differs from its counterpart."""
    return None if row.attribute_index is None else row.query[row.attribute_index]


def _partners(records: Sequence[Record]) -> Int[np.ndarray, " R"]:
    """For each counterfactual, the row of its true query, in whatever order they come; else -1."""
    # Equal queries on a photo get equal answers, so any of their rows will do.
    places = {(row.photo, row.query): index for index, row in enumerate(records) if row.box}
    return np.array(
        [
            places.get((row.photo, row.counterparts[0]), -1)
            if row.is_counterfactual and row.counterparts
            else -1
            for row in records
        ]
    )
