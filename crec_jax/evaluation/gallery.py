"""The report's examples: a few rows of each kind of success and failure."""

import posixpath
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from crec_jax import drawing
from crec_jax.evaluation.answered import Answered
from crec_jax.inference.result import Result
from crec_jax.reporting.page import photo_uri
from input_pipeline.records import Record

_EXAMPLES = 4
_SIDE = 400


class Example(NamedTuple):
    """One row."""

    record: Record
    result: Result
    iou: float
    photo: str  # Without its folder, since reports are passed around.
    uri: str


class Group(NamedTuple):
    """Examples of one outcome."""

    title: str
    rows: int  # In the whole split.
    examples: list[Example]


def gallery(split: Answered) -> Iterator[Group]:
    """Each row is in one group. Examples are drawn at random, so that they are typical of it."""
    is_counterfactual, is_boxed, is_found = split.outcomes
    is_true = ~is_counterfactual
    groups = {
        "Right: found and boxed": is_true & is_found & is_boxed,
        "Right: counterfactual rejected": is_counterfactual & ~is_found,
        "Wrong: found, with a wrong box": is_true & is_found & ~is_boxed,
        "Wrong: true query rejected": is_true & ~is_found,
        "Wrong: counterfactual accepted": is_counterfactual & is_found,
    }
    rng = np.random.default_rng(0)
    for title, is_in in groups.items():
        if is_in.any():
            rows = rng.permutation(np.flatnonzero(is_in))
            one_each = {split.records[row].photo: row for row in rows}
            picked = list(one_each.values())[:_EXAMPLES]
            yield Group(title, len(rows), [_example(split, row) for row in picked])


def _example(split: Answered, row: int) -> Example:
    record, result = split.records[row], split.results[row]
    targets = [record.box] if record.box else []
    picture = drawing.draw_boxes(record.photo.load(), [result.box], _SIDE, targets)
    name = posixpath.basename(record.photo.name)
    return Example(record, result, float(split.iou[row]), name, photo_uri(picture))
