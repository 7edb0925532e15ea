"""What a model says of one query. `predict` and `evaluate` read their answers in the same way."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from input_pipeline.boxes import Box
from input_pipeline.text import Words


@dataclasses.dataclass(frozen=True)
class Result:
    """Boxes are x1, y1, x2, y2 in pixels of the upright photo, clipped to it."""

    query: str
    found: bool
    probability: float  # That something in the photo fits the query.
    box: Box | None  # `best_box`, or None when nothing is found.
    best_box: Box
    mismatch: str | None  # The word that fits worst, or None when something is found.
    # Every object that was asked for, best first, with a score for each; none when not found.
    boxes: list[Box] = dataclasses.field(default_factory=list, hash=False)
    scores: list[float] = dataclasses.field(default_factory=list, hash=False)
    box_probability: float | None = None  # That `best_box` is the right box.
    # Words that were cut off or not understood, and so count neither for nor against the query.
    unchecked: list[str] = dataclasses.field(default_factory=list, hash=False)

    def __post_init__(self) -> None:
        if self.box and not self.boxes:
            self.boxes.append(self.box)
            self.scores.append(self.box_probability or self.probability)


def read_results(
    queries: Sequence[str],
    words: Sequence[Words],
    probability: Float[np.ndarray, " R"],
    boxes: Float[np.ndarray, "R 4"],
    word_logits: Float[np.ndarray, "R L"],
    word_mask: Bool[np.ndarray, "R L"],
) -> list[Result]:
    """One result for each query, whose split form is in `words`."""
    worst = np.where(word_mask, word_logits, -np.inf).argmax(-1)
    results = []
    for row, query in enumerate(queries):
        found = bool(probability[row] >= 0.5)
        x1, y1, x2, y2 = (round(float(value), 2) for value in boxes[row])
        results.append(
            Result(
                query=query,
                found=found,
                probability=float(probability[row]),
                box=(x1, y1, x2, y2) if found else None,
                best_box=(x1, y1, x2, y2),
                mismatch=None if found else words[row][worst[row]],
            )
        )
    return results
