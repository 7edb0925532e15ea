"""A split with a model's answers: what the scores, the report and the exports are made from."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float

from crec_jax.evaluation.metrics import Outcomes, outcomes
from crec_jax.evaluation.predictions import Predictions, Survey, predict_records, survey_photos
from crec_jax.inference.calibration import Calibration
from crec_jax.inference.result import Result, read_results
from crec_jax.inference.runner import Runner
from crec_jax.inference.workdir import TrainedModel
from input_pipeline import boxes
from input_pipeline.records import Photo, Record, by_photo


@dataclasses.dataclass(frozen=True)
class Answered:
    """Records, and a prediction for each."""

    records: Sequence[Record]
    predictions: Predictions
    calibration: Calibration
    shuffled: "Answered | None" = None  # The same queries, each asked of another photo.

    @functools.cached_property
    def outcomes(self) -> Outcomes:
        """What was right."""
        return outcomes(self.records, self.predictions, self.calibration)

    @functools.cached_property
    def probability(self) -> Float[np.ndarray, " R"]:
        """That each query fits something."""
        return self.calibration.match_probability(self.predictions.logit)

    @functools.cached_property
    def iou(self) -> Float[np.ndarray, " R"]:
        """Of the likeliest box with the true one; 0 for a counterfactual."""
        return boxes.iou(self.predictions.box, [row.box or (0, 0, 0, 0) for row in self.records])

    @functools.cached_property
    def results(self) -> list[Result]:
        """What `predict` would say of each row."""
        words, found = [row.query for row in self.records], self.predictions
        queries = [" ".join(query) for query in words]
        return read_results(
            queries, words, self.probability, found.box, found.word_logits, found.word_mask
        )

    @functools.cached_property
    def is_named(self) -> Bool[np.ndarray, " R"]:
        """Whether the word named as the mismatch is the edited one."""
        return np.array(
            [
                row.attribute_index is not None
                and result.mismatch == row.query[row.attribute_index]
                for row, result in zip(self.records, self.results, strict=True)
            ]
        )


def answer_split(
    model: TrainedModel, runner: Runner, records: Sequence[Record], shuffle: bool
) -> Answered:
    """Every host calls this. Shuffling needs two photos, and adds no encoder pass."""
    photos = list(by_photo(records))
    surveys = survey_photos(photos)
    moved = []
    if shuffle and len(photos) > 1:
        ring = [photos[index] for index in np.random.default_rng(0).permutation(len(photos))]
        other = dict(zip(ring, ring[1:] + ring[:1], strict=True))
        moved = [_moved(row, other[row.photo], surveys) for row in records]
    rows, count = [*records, *moved], len(records)
    found = predict_records(runner, model.weights, rows, model.config.data.workers)
    is_empty = np.array([surveys[row.photo].is_featureless for row in rows])
    found = found._replace(logit=np.where(is_empty, np.inf, found.logit))
    own, others = (Predictions(*(x[part] for x in found)) for part in np.s_[:count, count:])
    shuffled = Answered(moved, others, model.calibration) if moved else None
    return Answered(records, own, model.calibration, shuffled)


def _moved(row: Record, photo: Photo, surveys: Mapping[Photo, Survey]) -> Record:
    """The row on another photo, with its box at the same relative place."""
    scale = np.tile(np.divide(surveys[photo].size, surveys[row.photo].size), 2)
    box = boxes.from_corners((scale * row.box).tolist()) if row.box else None
    return dataclasses.replace(row, photo=photo, box=box)
