"""Asking a trained model about a photo."""

import dataclasses
import io
import logging
import threading
from collections.abc import Iterable
from typing import Self

import jax
import numpy as np
from jaxtyping import Float
from PIL import Image

from crec_jax.inference.featureless import is_featureless
from crec_jax.inference.reading import Reading, read_queries
from crec_jax.inference.result import Result
from crec_jax.inference.runner import Runner
from crec_jax.inference.workdir import PathLike, TrainedModel
from input_pipeline.errors import InputError, some_of
from input_pipeline.images import ImageLike, load_image
from input_pipeline.records import Photo
from input_pipeline.text import Words, parse_query

__all__ = ["Explanation", "Predictor", "Result"]

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Explanation:
    """A result, with where the model looked and what it made of each word."""

    result: Result
    regions: Float[np.ndarray, "N 4"]  # Grid cells or candidate boxes, in the photo's pixels.
    attention: Float[np.ndarray, " N"]  # Over the regions; sums to 1.
    # Each word that was weighed, with the chance that it is the wrong one if any is.
    blame: list[tuple[str, float]]


class Predictor:
    """Boxes what a phrase describes, or says that nothing fits and names the word to blame."""

    def __init__(self, model: TrainedModel) -> None:
        self._model = model
        # One query at a time: any number of them then share a program, and none is padding.
        self._runner = Runner(model.family, 1, 1, jax.local_devices()[:1])
        self._weights = self._runner.place(model.weights)
        self._lock = threading.Lock()  # A family keeps the features of one such photo at a time.

    @classmethod
    def load(cls, workdir: PathLike | None = None) -> Self:
        """The best weights of a workdir, or the model that ships with the package."""
        return cls(TrainedModel.load(workdir))

    def predict(self, image: ImageLike, queries: str | Iterable[str]) -> list[Result]:
        """One result for each query. The image is a path, a PIL image or an array."""
        return [explanation.result for explanation in self.explain(image, queries)]

    def explain(self, image: ImageLike, queries: str | Iterable[str]) -> list[Explanation]:
        """`predict`, with the attention and the words' weights, at no further cost."""
        texts = [queries] if isinstance(queries, str) else list(queries)
        words = [self._cut(query) for query in parse_queries(texts)]
        photo = _LoadedPhoto("the image", load_image(image))
        with self._lock:
            readings = list(read_queries(self._runner, self._weights, [(photo, texts)], 0, True))
        _warn_of_unknown_words(words, readings)
        if texts and is_featureless(photo.image):
            logger.warning("The image is blank or noise, so nothing is found in it.")
            readings = [reading.blanked() for reading in readings]
        explanations = []
        for each in readings:
            assert each.regions is not None and each.attention is not None
            result = each.result(self._model.calibration)
            explanations.append(Explanation(result, each.regions, each.attention, each.blame()))
        return explanations

    def _cut(self, words: Words) -> Words:
        if len(words) > (limit := self._model.config.data.max_words):
            logger.warning(
                'A query has %d words and this model reads %d, so it was cut to "%s".',
                len(words),
                limit,
                " ".join(words[:limit]),
            )
        return words[:limit]


def parse_queries(texts: Iterable[str]) -> list[Words]:
    """Splits queries into words, and refuses them all if one is faulty."""
    queries = []
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise InputError(f"Query {number} is {text!r}; expected a string.")
        queries.append(parse_query(text, f"Query {number}"))
    return queries


@dataclasses.dataclass(frozen=True, eq=False)
class _LoadedPhoto(Photo):
    image: Image.Image

    def load(self) -> Image.Image:
        return self.image

    def read(self) -> bytes:
        file = io.BytesIO()
        self.image.save(file, "PPM")  # Lossless, and no more work than a copy.
        return file.getvalue()


def _warn_of_unknown_words(queries: list[Words], readings: list[Reading]) -> None:
    unknown = dict.fromkeys(
        word
        for words, reading in zip(queries, readings, strict=True)
        for word, logit in zip(words, reading.word_logits, strict=False)
        if np.isnan(logit)
    )
    if unknown:
        logger.warning("Unknown to this model, and so not checked: %s.", some_of(unknown, 10))
