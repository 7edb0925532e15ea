"""A model's predictions for records, one row each, on any number of hosts."""

import concurrent.futures
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import tqdm
from jax.experimental import multihost_utils
from jaxtyping import Bool, Float

from crec_jax.inference.featureless import is_featureless
from crec_jax.inference.runner import Runner
from crec_jax.weights import Weights
from input_pipeline.boxes import Size
from input_pipeline.records import Photo, Record


class Predictions(NamedTuple):
    """The fields of `Answers` that metrics need, in the order of the records."""

    box: Float[np.ndarray, "R 4"]
    confidence: Float[np.ndarray, " R"]
    logit: Float[np.ndarray, " R"]
    word_logits: Float[np.ndarray, "R L"]
    word_mask: Bool[np.ndarray, "R L"]


class Survey(NamedTuple):
    """What is known of a photo without a model."""

    size: Size
    is_featureless: bool


def survey_photos(photos: Sequence[Photo]) -> dict[Photo, Survey]:
    """Every host calls this with the same photos, decodes its share, and gets all."""

    def look(photo: Photo) -> tuple[int, ...]:
        image = photo.load()
        return (*image.size, is_featureless(image))

    table = np.zeros((len(photos), 3), np.int32)
    mine = slice(jax.process_index(), None, jax.process_count())
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        table[mine] = np.reshape(list(pool.map(look, photos[mine])), (-1, 3))
    if jax.process_count() > 1:
        table = multihost_utils.process_allgather(table).sum(0)
    return {
        photo: Survey((width, height), bool(flag))
        for photo, (width, height, flag) in zip(photos, table.tolist(), strict=True)
    }


def predict_records(
    runner: Runner, weights: Weights, records: Sequence[Record], workers: int = 0
) -> Predictions:
    """Every host calls this with the same records, reads its share of photos, and gets all rows."""
    rows: dict[Photo, list[int]] = {}
    for row, record in enumerate(records):
        rows.setdefault(record.photo, []).append(row)
    mine = list(rows.items())[jax.process_index() :: jax.process_count()]
    requests = [(photo, [records[row].query for row in asked]) for photo, asked in mine]
    order = np.array([row for _, asked in mine for row in asked], np.intp)
    family, sample = runner.family, records[0].query
    family.prepare([photo for photo, _ in mine], [sample, *(records[row].query for row in order)])

    count, words = len(records), family.featurizer.encode([sample])["word_mask"].shape[-1]
    shapes = [(count, 4), (count,), (count,), (count, words), (count, words)]
    table = Predictions(*(np.zeros(shape, np.float32) for shape in shapes))
    is_quiet = jax.process_index() > 0 or None  # None: quiet unless on a terminal.
    with tqdm.tqdm(
        total=len(order), desc="evaluate", unit="query", leave=False, disable=is_quiet
    ) as bar:
        done = 0
        for answers in runner.run(runner.place(weights), requests, workers):
            batch = order[done : done + len(answers.box)]
            for name, column in table._asdict().items():
                column[batch] = getattr(answers, name)
            done += len(batch)
            bar.update(len(batch))
    if jax.process_count() > 1:  # Each row is zero on every host but one.
        table = Predictions(*(x.sum(0) for x in multihost_utils.process_allgather(table)))
    return table._replace(word_mask=table.word_mask > 0)
