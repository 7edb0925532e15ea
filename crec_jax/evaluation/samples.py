"""The picture of sample predictions that a run ends with."""

import itertools
from collections.abc import Iterable

from PIL import Image

from crec_jax import drawing
from crec_jax.evaluation.answered import Answered
from input_pipeline.records import Photo

_PHOTOS = 8
_TITLE = (
    "Under each photo: a true query, whose right box is dashed, then a counterfactual, "
    "which should be not found."
)


def draw_samples(splits: Iterable[Answered]) -> Image.Image:
    """The splits' first photos in turn, each with its first true query and first counterfactual.

    They are not picked by how the model did.
    """
    turns = itertools.zip_longest(*(_first_rows(split) for split in splits))
    panels = []
    for split, rows in itertools.islice(filter(None, itertools.chain(*turns)), _PHOTOS):
        records = [split.records[row] for row in rows]
        targets = [record.box for record in records if record.box]
        results = [split.results[row] for row in rows]
        panels.append(drawing.draw_results(records[0].photo.load(), results, 320, targets))
    return drawing.contact_sheet(panels, _TITLE)


def _first_rows(split: Answered) -> list[tuple[Answered, list[int]]]:
    first: dict[Photo, dict[bool, int]] = {}
    for index, record in enumerate(split.records):
        first.setdefault(record.photo, {}).setdefault(record.is_counterfactual, index)
    return [(split, [rows[label] for label in sorted(rows)]) for rows in first.values()]
