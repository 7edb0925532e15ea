"""What a model makes of a query, and the one place where that becomes a `Result`."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from jaxtyping import Float

from crec_jax.inference.calibration import Calibration
from crec_jax.inference.result import Result
from crec_jax.inference.runner import Runner
from crec_jax.weights import Weights
from input_pipeline.boxes import Box
from input_pipeline.records import Photo, Record
from input_pipeline.text import Words, split_words


@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """A model's uncalibrated answer to one query."""

    query: str
    words: Words
    box: Box
    confidence: float  # The box head's, from 0 to 1.
    logit: float  # The log-odds of a counterfactual.
    # The same for each of `words`, if told that it was the edited one; NaN if it wasn't weighed.
    word_logits: Float[np.ndarray, " L"]
    # Every box that the model could have given, or None if it isn't limited to candidates.
    candidates: Float[np.ndarray, "N 4"] | None = None
    regions: Float[np.ndarray, "N 4"] | None = None
    attention: Float[np.ndarray, " N"] | None = None
    blame_logits: Float[np.ndarray, " L"] | None = None  # In place of `word_logits`, to name one.

    def blanked(self) -> Self:
        """For a featureless photo, in which nothing is found."""
        return dataclasses.replace(self, logit=np.inf)

    def blame(self) -> list[tuple[str, float]]:
        """Each word that was weighed, with the chance that it is the wrong one if any is."""
        places = np.flatnonzero(~np.isnan(self.word_logits))
        logits = (self.word_logits if self.blame_logits is None else self.blame_logits)[places]
        shares = np.exp(logits - np.logaddexp.reduce(logits))
        return [(self.words[i], float(share)) for i, share in zip(places, shares, strict=True)]

    def result(
        self, calibration: Calibration, threshold: float = 0.5, top_k: int | None = None
    ) -> Result:
        """The verdict at this threshold."""
        probability = float(calibration.match_probability(np.array(self.logit)))
        found = probability >= threshold
        worst, _ = max(self.blame(), key=lambda item: item[1], default=(self.words[0], 0))
        return Result(
            query=self.query,
            found=found,
            probability=probability,
            box=self.box if found else None,
            best_box=self.box,
            mismatch=None if found else worst,
            box_probability=min(self.confidence, probability),
            unchecked=[self.words[i] for i in np.flatnonzero(np.isnan(self.word_logits))],
        )


def read_queries(
    runner: Runner,
    weights: Weights,
    requests: Sequence[tuple[Photo, Sequence[str]]],
    workers: int = 0,
    with_attention: bool = False,
    store: bool = True,
) -> Iterator[Reading]:
    """A reading of each query of each photo, in order. `weights` come from `runner.place`.

    Without `store`, no features are written to the cache.
    """
    asked = [(photo, [split_words(text) for text in texts]) for photo, texts in requests if texts]
    if not asked:
        return
    queries = [words for _, each in asked for words in each]
    runner.family.prepare([photo for photo, _ in asked], queries, store)
    rows = ((said, i) for said in runner.run(weights, asked, workers) for i in range(len(said.box)))
    texts = (text for _, each in requests for text in each)
    for text, words, (said, row) in zip(texts, queries, rows, strict=True):
        logits = np.where(said.word_mask[row], said.word_logits[row], np.nan)[: len(words)]
        x1, y1, x2, y2 = (round(float(value), 2) for value in said.box[row])
        yield Reading(
            text,
            words,
            (x1, y1, x2, y2),
            float(said.confidence[row]),
            float(said.logit[row]),
            np.pad(logits, (0, len(words) - len(logits)), constant_values=np.nan),
            said.regions[row] if said.has_candidates[row] else None,
            *((said.regions[row], said.attention[row]) if with_attention else (None, None)),
            said.blame_logits[row],
        )


def calibrate(
    readings: Sequence[Reading], records: Sequence[Record], earlier: Calibration, verdicts: bool
) -> Calibration:
    """Refits what the held-out rows allow. `verdicts` says that the model was trained on pairs."""
    labels = np.array([row.is_counterfactual for row in records])
    if verdicts and 0 < labels.sum() < len(labels):
        return Calibration.fit(np.array([reading.logit for reading in readings]), labels)
    return earlier
