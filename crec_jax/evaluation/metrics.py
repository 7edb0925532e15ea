"""Computes every metric of a split, with its interval. docs/evaluate.md defines the metrics."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import flax.struct
import jax
import numpy as np
from clu import metrics
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from crec_jax.reporting.bootstrap import Bootstrap, Resampled
from crec_jax.result import Result
from input_pipeline import boxes
from input_pipeline.records import AttributeType, Photo, Record
from input_pipeline.text import split_words

Column = Float[np.ndarray, " R"]
Flags = Bool[np.ndarray, " R"]
Scores = dict[str, Any]  # A split's entry in results.json.
# Maps a metric to each row's credit, from 0 to 1, and to each row's weight in the average.
Credits = dict[str, tuple[np.ndarray, np.ndarray]]

NO_BOX = (0.0, 0.0, 0.0, 0.0)  # The `best_box` of an answer that gives no box.
IOU_THRESHOLD = 0.5  # A box is right above this IoU, as in the paper's Acc-Box.
SURE = 0.8  # From this `box_probability` on, a user might act on a box without looking at it.
# Each size class starts at this share of the photo's area. Models resize their photos, so a size
# in pixels would say little.
SIZES = {"small": 0.0, "medium": 0.03, "large": 0.2}
# Each metric's key in results.json, and its heading in tables.
FIGURES = {
    "acc_box": "Acc-Box",
    "acc_cls": "Acc-Cls",
    "acc_cf": "Acc-Cf",
    "auroc": "AUROC",
    "pair_accuracy": "Pair accuracy",
    "pair_ranking": "Pair ranking",
    "no_target_accuracy": "No-target accuracy, N-acc",
    "target_accuracy": "Target accuracy, T-acc",
    "word_accuracy": "Right word named",
    "precision_at_f1": "Pr@(F1=1, IoU>=0.5)",
    "all_boxes_accuracy": "True queries, every box right",
    "multi_target_accuracy": "Several targets, all right",
    "box_recall": "Box recall",
    "box_precision": "Box precision",
    "acc_box_75": "Acc-Box@0.75",
    "acc_box_90": "Acc-Box@0.9",
    "sure_share": "Sure of the box",
    "sure_acc_box": "Acc-Box when sure",
    "sure_precision": "Precision when sure",
    "candidate_recall": "Proposal recall",
    "not_understood_share": "Not understood",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Answered:
    """A split with one method's answers. The method is a model or a baseline.

    Every array has one entry for each record. A field is None if the method doesn't provide it,
    and the metrics that need the field are then undefined.

    Attributes:
        records: The queries, with their ground truth.
        is_found: Whether the method says that something in the photo fits the query.
        score: The match score, which is higher for a query that is more likely true.
        iou: The highest IoU of the method's best box with a true box, or 0 if there is none.
        names_wrong_word: Whether the word that the method names as wrong is labelled as wrong.
        has_all_boxes: Whether its boxes match the true ones one to one. For a counterfactual,
            that means giving no box.
        is_sure: Whether its `box_probability` is at least `SURE`.
        is_not_understood: Whether it says that it can't understand the query.
        matched: How many of its boxes match a true one, one to one.
        results: A model's answers in full, with None for a row that it didn't answer. A baseline
            has none.
        sizes: The size of each photo that could be opened.
        hashes: The SHA-256 digest of each photo that is a file and could be opened.
        confidence: The box head's confidence, which the paper's Table 5 thresholds.
        oracle_logit: The log-odds of a counterfactual, given the oracle edited word.
        proposal_recall: The share of the row's true boxes that one of the proposals covers.
        accuracies: The paper's three metrics, as the hosts accumulated them.
        shuffled: The model's answers when each query is asked of another photo.
    """

    records: Sequence[Record]
    is_found: Flags
    score: Column | None = None
    iou: Column | None = None
    names_wrong_word: Flags | None = None
    has_all_boxes: Flags | None = None
    is_sure: Flags | None = None
    is_not_understood: Flags | None = None
    matched: Int[np.ndarray, " R"] | None = None
    results: Sequence[Result | None] = ()
    sizes: Mapping[Photo, boxes.Size] = dataclasses.field(default_factory=dict)
    hashes: Mapping[Photo, str] = dataclasses.field(default_factory=dict)
    confidence: Column | None = None
    oracle_logit: Column | None = None
    proposal_recall: Column | None = None
    accuracies: "Accuracies | None" = None
    shuffled: "Answered | None" = None

    @classmethod
    def of(cls, records: Sequence[Record], results: Sequence[Result | None], **fields: Any) -> Self:
        """Compares a model's results with the ground truth.

        Args:
            records: At least one query.
            results: Each record's result, made without the oracle edited word. None stands for a
                row without an answer, which counts as wrong.
            **fields: Any of the attributes from `sizes` on.

        Returns:
            The split with these answers.
        """
        rows = (_compare_with_truth(*pair) for pair in zip(records, results, strict=True))
        columns = map(np.array, zip(*rows, strict=True))
        score, is_found, iou, is_named, has_all, is_sure, matched = columns
        given = [result for result in results if result]
        # A method that rejects queries that it understood, and never says why, names no words.
        rejected = [x for x in given if x.status == "not_found"]
        names_words = not rejected or any(x.mismatch is not None for x in rejected)
        return cls(
            records,
            is_found,
            score=None if np.isnan(score).any() else score,
            iou=iou,
            names_wrong_word=is_named if names_words else None,
            has_all_boxes=has_all,
            is_sure=is_sure if any(x.box_probability is not None for x in given) else None,
            is_not_understood=np.array([bool(x and x.status == "not_understood") for x in results]),
            matched=matched,
            results=results,
            **fields,
        )

    @functools.cached_property
    def is_true(self) -> Flags:
        """Whether something in the photo really fits each query."""
        return np.array([not row.is_counterfactual for row in self.records])

    @property
    def is_box_right(self) -> Flags:
        """Whether the best box of each row is right, be the query found or not."""
        return np.zeros_like(self.is_true) if self.iou is None else self.iou > IOU_THRESHOLD

    @property
    def edited_word_given(self) -> "Answered | None":
        """The answers under the paper's protocol, which thresholds the oracle's logit at 0."""
        logit = self.oracle_logit
        return None if logit is None else Answered(self.records, logit <= 0, -logit, self.iou)

    def paper_credits(self) -> Credits:
        """Each row's part in the paper's Acc-Box, Acc-Cls and Acc-Cf (section 3.2)."""
        is_true, is_box_right, has_boxes = self.is_true, self.is_box_right, self.iou is not None
        is_class_right, every = self.is_found == is_true, np.ones_like(is_true)
        return {
            "acc_box": (is_box_right, is_true & has_boxes),
            "acc_cls": (is_class_right, every),
            "acc_cf": (is_class_right & (is_box_right | ~is_true), every & has_boxes),  # Eq. 10.
        }

    def scores(
        self, baselines: Mapping[str, "Answered"] | None = None, before: "Answered | None" = None
    ) -> Scores:
        """Computes the metrics of the whole split and of its subsets.

        Args:
            baselines: Other methods' answers to the same queries, by name.
            before: The answers of the model that this one was fine-tuned from.

        Returns:
            The split's entry in `results.json`, without its warnings.
        """
        scorer = Scorer(self.records)
        scores = scorer.score(self, accuracies=self.accuracies)
        scores["photos"] = len({row.photo for row in self.records})
        scores["edited_word_given"] = None
        if self.edited_word_given and scorer.has_edited_word.any():
            scores["edited_word_given"] = scorer.score(
                self.edited_word_given, scorer.has_edited_word
            )
        types = np.array([row.attribute_type or 0 for row in self.records])
        scores["by_attribute"] = {
            kind.name.lower(): scorer.score(self, types == kind)
            for kind in AttributeType
            if kind in types
        }
        sizes = np.array([self._size_class(row) for row in self.records])
        scores["by_size"] = {key: scorer.score(self, sizes == key) for key in SIZES if key in sizes}
        if baselines:
            scores["baselines"] = {name: scorer.score(each) for name, each in baselines.items()}
        if before:
            scores |= {"before": scorer.score(before), "change": scorer.change(before, self)}
        return scores

    def _size_class(self, row: Record) -> str:
        """A key of `SIZES`, or "" for a row without a box or without its photo's size."""
        if not row.box or row.photo not in self.sizes:
            return ""
        share = np.mean([boxes.area(box) for box in row.boxes]) / np.prod(self.sizes[row.photo])
        return [key for key, start in SIZES.items() if share >= start][-1]


@flax.struct.dataclass
class Accuracies(metrics.Collection):
    """Accumulates the paper's three metrics over batches and hosts.

    The sums are NumPy arrays, so they are exact, compile nothing and don't use the accelerator.
    """

    acc_box: metrics.Average
    acc_cls: metrics.Average
    acc_cf: metrics.Average

    @classmethod
    @functools.cache
    def zero(cls) -> Self:
        """Gives the same as CLU's `empty`, but in host memory."""
        return jax.tree.map(lambda x: np.zeros(x.shape), jax.eval_shape(cls.empty))

    @classmethod
    def of(cls, method: Answered, where: Flags | bool = True) -> Self:
        """Sums the metrics over some rows.

        Args:
            method: The rows, with their answers.
            where: Selects the rows that count.

        Returns:
            Sums that can be merged with those of other rows.
        """
        averages = {
            name: metrics.Average(100.0 * is_right[counts & where].sum(), (counts & where).sum())
            for name, (is_right, counts) in method.paper_credits().items()
        }
        return dataclasses.replace(cls.zero(), **averages)

    def figures(self) -> dict[str, float]:
        """Gives each metric in percent, leaving out those that have no rows."""
        with np.errstate(invalid="ignore"):
            return {name: float(x) for name, x in self.compute().items() if not np.isnan(x)}


class Scorer:
    """Scores any number of methods on one split, all with the same bootstrap resamples."""

    def __init__(self, records: Sequence[Record]) -> None:
        """Draws the resamples of the records' photos."""
        self.has_edited_word = np.array([row.attribute_index is not None for row in records])
        self.bootstrap = Bootstrap([row.photo for row in records])
        self._targets = np.array([len(row.boxes) for row in records])
        self._has_wrong_words = np.array([bool(row.wrong_words) for row in records])
        self._partner = _partners(records)

    def resample(
        self, method: Answered, where: Flags | bool = True
    ) -> dict[str, tuple[Resampled, np.ndarray]]:
        """Computes each metric on the split and on each of its resamples.

        Args:
            method: A method's answers to the split's queries.
            where: Selects the rows that count.

        Returns:
            For each key of `FIGURES`, the values, which are NaN where the metric is undefined,
            and each row's weight in them.
        """
        credits, nothing = self._credits(method), np.zeros_like(method.is_true)
        figures = {}
        for name in FIGURES:
            credit, counts = credits.get(name, (nothing, nothing))
            counts = counts * where
            if name == "auroc":
                figures[name] = self.bootstrap.aurocs(credit, method.is_true, counts), counts
            else:
                figures[name] = self.bootstrap.means(100.0 * credit, counts), counts
        return figures

    def score(
        self, method: Answered, where: Flags | bool = True, accuracies: Accuracies | None = None
    ) -> Scores:
        """Computes each metric with its 95% interval.

        Args:
            method: A method's answers to the split's queries.
            where: Selects the rows that count.
            accuracies: The paper's metrics on those rows, if they have been accumulated already.

        Returns:
            The number of rows under "count", each metric under its key (None if it is
            undefined), and their intervals and sample sizes under "intervals" and "counts".
        """
        found = {
            name: self.bootstrap.share_summary(figures, counts, full_scale(name))
            for name, (figures, counts) in self.resample(method, where).items()
        }
        papers = (accuracies or Accuracies.of(method, where)).figures()
        return {
            "count": found["acc_cls"].rows,
            **{name: papers.get(name, estimate.value) for name, estimate in found.items()},
            "intervals": {name: x.interval and list(x.interval) for name, x in found.items()},
            "counts": {name: estimate.rows for name, estimate in found.items()},
        }

    def change(self, before: Answered, after: Answered) -> Scores:
        """Computes how each metric differs between two methods, with a paired 95% interval.

        Args:
            before: One method's answers to the split's queries.
            after: The answers of the method that is compared with it.

        Returns:
            Each difference under its metric's key, and their intervals under "intervals".
        """
        old, new = self.resample(before), self.resample(after)
        found = {
            name: self.bootstrap.difference_summary(
                new[name][0] - old[name][0], full_scale(name), (old[name][1], new[name][1])
            )
            for name in FIGURES
        }
        intervals = {name: x.interval and list(x.interval) for name, x in found.items()}
        return {**{name: x.value for name, x in found.items()}, "intervals": intervals}

    def _credits(self, method: Answered) -> Credits:
        """Each row's part in every metric that the method allows. AUROC gets the raw scores."""
        is_true, is_found, partner = method.is_true, method.is_found, self._partner
        is_paired, every = partner >= 0, np.ones_like(is_true)
        credits = method.paper_credits() | {
            "pair_accuracy": (is_found[partner] & ~is_found, is_paired),
            "no_target_accuracy": (~is_found, ~is_true),
            "target_accuracy": (is_found, is_true),
        }
        if (score := method.score) is not None:
            credits["auroc"] = (score, every)
            above, ties = np.greater(score[partner], score), np.equal(score[partner], score)
            credits["pair_ranking"] = (above + ties / 2, is_paired)
        if method.iou is not None:
            credits["acc_box_75"] = (method.iou > 0.75, is_true)
            credits["acc_box_90"] = (method.iou > 0.9, is_true)
        if method.names_wrong_word is not None:
            credits["word_accuracy"] = (method.names_wrong_word, self._has_wrong_words & ~is_found)
        if method.has_all_boxes is not None:
            credits["precision_at_f1"] = (method.has_all_boxes, every)
            credits["all_boxes_accuracy"] = (method.has_all_boxes, is_true)
            credits["multi_target_accuracy"] = (method.has_all_boxes, self._targets > 1)
        if method.matched is not None:
            given = np.array([len(result.boxes) if result else 0 for result in method.results])
            credits["box_recall"] = (method.matched / self._targets.clip(1), self._targets)
            credits["box_precision"] = (method.matched / given.clip(1), given)
        if method.is_sure is not None:
            credits["sure_share"] = (method.is_sure, is_true)
            credits["sure_acc_box"] = (method.is_box_right, is_true & method.is_sure)
            credits["sure_precision"] = (method.is_box_right, is_found & method.is_sure)
        if method.is_not_understood is not None:
            credits["not_understood_share"] = (method.is_not_understood, every)
        if method.proposal_recall is not None:
            credits["candidate_recall"] = (method.proposal_recall, self._targets)
        return credits


def full_scale(name: str) -> float:
    """Gives the top of a metric's scale. AUROC is a fraction, and the others are in percent."""
    return 1.0 if name.endswith("auroc") else 100.0


def edited_word(row: Record) -> str | None:
    """Gives the word in which the row differs from its counterpart, if that is known."""
    return None if row.attribute_index is None else row.query[row.attribute_index]


def overlaps(first: ArrayLike, second: ArrayLike) -> Float[np.ndarray, "A B"]:
    """Computes the IoU of every pair of boxes from two lists.

    Args:
        first: One box, or a list of A boxes.
        second: One box, or a list of B boxes.

    Returns:
        The matrix of IoUs.
    """
    return boxes.iou(np.reshape(first, (-1, 1, 4)), np.reshape(second, (1, -1, 4)))


def _compare_with_truth(
    row: Record, result: Result | None
) -> tuple[float, bool, float, bool, bool, bool, int]:
    """One row's entries of `Answered` from `score` to `matched`, but for `is_not_understood`."""
    if result is None:
        # The score lies outside 0 to 1 on the wrong side, so the row ranks below any real answer.
        return 2.0 if row.is_counterfactual else -1.0, not row.box, 0.0, False, False, False, 0
    matched = _count_matches(result.boxes, row.boxes)
    return (
        result.probability,
        result.found,
        overlaps(result.best_box, row.boxes).max(initial=0),
        not set(split_words(result.mismatch or "")).isdisjoint(row.wrong_words),
        result.found == bool(row.box) and matched == len(result.boxes) == len(row.boxes),
        (result.box_probability or 0) >= SURE,
        matched,
    )


def _count_matches(given: Sequence[boxes.Box], targets: Sequence[boxes.Box]) -> int:
    """Matches boxes with targets one to one, greedily by IoU as gRefCOCO does, and counts them."""
    iou, count = overlaps(given, targets), 0
    while iou.max(initial=0) >= IOU_THRESHOLD:
        first, second = np.unravel_index(iou.argmax(), iou.shape)
        iou[first, :] = iou[:, second] = 0
        count += 1
    return count


def _partners(records: Sequence[Record]) -> Int[np.ndarray, " R"]:
    """For each counterfactual, the index of the true query that it was made from; otherwise -1."""
    # Equal queries on one photo get equal answers, so any of their rows will do.
    indices = {(row.photo, row.query): index for index, row in enumerate(records) if row.box}
    return np.array(
        [
            indices.get((row.photo, row.counterparts[0]), -1)
            if row.is_counterfactual and row.counterparts
            else -1
            for row in records
        ]
    )
