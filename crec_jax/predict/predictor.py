"""The Python interface for asking a trained model about photos."""

import collections
import concurrent.futures
import dataclasses
import functools
import itertools
import logging
import numbers
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float
from PIL import Image

from crec_jax.photos.model import PhotosFamily
from crec_jax.predict.decode import RawPrediction, raw_predictions
from crec_jax.predict.featureless import is_featureless
from crec_jax.predict.forward import Runner
from crec_jax.predict.loading import TrainedModel
from crec_jax.pretrained import sam
from crec_jax.result import Check, Result
from crec_jax.workdir.run import PathLike
from input_pipeline.errors import InputError, brief, some_of
from input_pipeline.images import ImageLike, encode, load_image
from input_pipeline.records import Photo
from input_pipeline.text import parse_query

logger = logging.getLogger(__name__)

Queries = str | Iterable[str]

_MAX_DECODERS = 8  # Threads that read and decode photos ahead of the model.
_WORDS_LISTED = 10
_CANNOT_REJECT = (
    "This model was never trained on a false query, so it can't reject one. Use its boxes, and "
    "ignore `found` and `probability`."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Explanation:
    """A result, with where the model looked and what it made of each part of the query.

    Attributes:
        result: The answer.
        regions: The grid cells or candidate boxes, in the photo's pixels.
        attention: The network's attention over the regions. It sums to 1.
        blame: Each word that may be the wrong one, with the probability that it is if any is.
        tree: The parsed query, with the probability of each of its nodes.
    """

    result: Result
    regions: Float[np.ndarray, "N 4"]
    attention: Float[np.ndarray, " N"]
    blame: list[tuple[str, float]]
    tree: Check = dataclasses.field(default=Check("object", "", 0.0))


class _Options(NamedTuple):
    threshold: float
    top_k: int | None
    all_instances: bool
    segmenter: sam.Segmenter | None


class Predictor:
    """Boxes what a phrase describes, or says that nothing fits and which word is wrong."""

    def __init__(self, model: TrainedModel) -> None:
        self._model = model
        self._devices = jax.local_devices()[:1]
        # One runner for each number of photos in a batch. A lone photo takes one phrase at a time,
        # so that any number of phrases share a compiled program and none is padding.
        self._runners = {1: Runner(model.family, 1, 1, self._devices)}
        self._weights = self._runners[1].place(model.weights)
        self._lock = threading.Lock()  # A model keeps the features of its last few photos alone.
        self._segmenter = functools.lru_cache(1)(sam.Segmenter)

    @classmethod
    def load(cls, workdir: PathLike | None = None) -> Self:
        """Loads a trained model.

        Args:
            workdir: A run of `train`, local or gs://. By default, the shipped model.

        Returns:
            A predictor with the run's best weights.

        Raises:
            InputError: The folder is no workdir, or a file of it is damaged.
        """
        return cls(TrainedModel.load(workdir))

    def predict(
        self,
        image: ImageLike,
        queries: Queries,
        threshold: float = 0.5,
        top_k: int | None = None,
        *,
        all_instances: bool = False,
        masks: bool | str = False,
    ) -> list[Result]:
        """Answers queries about one photo.

        Args:
            image: A path, an http(s) URL, bytes, an open file, a PIL image or an RGB array.
            queries: One query, or several.
            threshold: The probability from which a query is found.
            top_k: The most distinct objects to give, in place of the number that a query names.
            all_instances: Whether "a dog" gives every dog whose own score reaches `threshold`.
            masks: Whether to give each box a mask, or the hub name or folder of the SAM model to
                do it with. It needs the `torch` extra.

        Returns:
            One result for each query.

        Raises:
            InputError: The image can't be read, a query is empty or too long, or an option is out
                of range or doesn't suit the model.
        """
        explanations = self.explain(
            image, queries, threshold, top_k, all_instances=all_instances, masks=masks
        )
        return [each.result for each in explanations]

    def explain(
        self,
        image: ImageLike,
        queries: Queries,
        threshold: float = 0.5,
        top_k: int | None = None,
        *,
        all_instances: bool = False,
        masks: bool | str = False,
    ) -> list[Explanation]:
        """Answers queries as `predict` does, at the same cost, and explains each answer.

        Args:
            image: As for `predict`.
            queries: As for `predict`.
            threshold: As for `predict`.
            top_k: As for `predict`.
            all_instances: As for `predict`.
            masks: As for `predict`.

        Returns:
            One explanation for each query.

        Raises:
            InputError: In the cases in which `predict` raises it.
        """
        check_options(threshold, top_k)
        opened = _open(0, image, queries, "The image")
        options = self._options(threshold, top_k, all_instances, masks)
        (explanations,) = self._explain([opened], 1, options)
        self._warn([each.result for each in explanations], set())
        return explanations

    def predict_many(
        self,
        requests: Iterable[tuple[ImageLike | Photo, Queries]],
        threshold: float = 0.5,
        top_k: int | None = None,
        batch_size: int | None = None,
        *,
        all_instances: bool = False,
        masks: bool | str = False,
    ) -> Iterator[list[Result] | InputError]:
        """Answers queries about many photos, reading each only shortly before it is needed.

        Args:
            requests: Pairs of an image and its queries, as `predict` takes them.
            threshold: The probability from which a query is found.
            top_k: The most distinct objects to give, in place of the number that a query names.
            batch_size: The photos that are encoded together. By default it is 1 on a CPU, and the
                config's `eval.photos_per_device` on an accelerator.
            all_instances: As for `predict`.
            masks: As for `predict`.

        Returns:
            An iterator over each pair's results, in order. A faulty pair gives its error in place
            of results, and the rest go on.

        Raises:
            InputError: An option is out of range or doesn't suit the model.
        """
        check_options(threshold, top_k, batch_size)
        if batch_size is None:
            on_cpu = self._devices[0].platform == "cpu"
            batch_size = 1 if on_cpu else self._model.config.eval.photos_per_device
        options = self._options(threshold, top_k, all_instances, masks)
        return self._stream(requests, options, batch_size)

    def _options(
        self, threshold: float, top_k: int | None, all_instances: bool, masks: bool | str
    ) -> _Options:
        if all_instances and not isinstance(self._model.family, PhotosFamily):
            raise InputError(
                "This model was trained to pick one object, so it can't give every instance. Use "
                "the shipped model or one of the `photos` preset, or ask for its top_k best boxes."
            )
        source = masks if isinstance(masks, str) else sam.DEFAULT
        return _Options(threshold, top_k, all_instances, self._segmenter(source) if masks else None)

    def _stream(
        self,
        requests: Iterable[tuple[ImageLike | Photo, Queries]],
        options: _Options,
        batch_size: int,
    ) -> Iterator[list[Result] | InputError]:
        opened = _open_ahead(requests, batch_size + 1)
        warned: set[str] = set()
        while batch := list(itertools.islice(opened, batch_size)):
            readable = [each for each in batch if isinstance(each, _Opened)]
            explanations = iter(self._explain(readable, batch_size, options))
            for each in batch:
                if isinstance(each, InputError):
                    yield each
                    continue
                results = [explanation.result for explanation in next(explanations)]
                self._warn(results, warned)
                yield results

    def _explain(
        self, batch: Sequence["_Opened"], size: int, options: _Options
    ) -> list[list[Explanation]]:
        model, requests = self._model, [(each.photo, each.texts) for each in batch]

        def explanation(raw: RawPrediction) -> Explanation:
            match, outputs = raw.match(model.calibration), raw.outputs
            return Explanation(
                raw.result(model.calibration, options.threshold, options.top_k, match),
                np.concatenate([x.boxes if x.regions is None else x.regions for x in outputs]),
                np.concatenate([x.attention for x in outputs]) / len(outputs),
                [(raw.query.words[position], x) for position, x in sorted(match.blame.items())],
                match.check,
            )

        with self._lock:
            if size not in self._runners:
                slots = model.config.eval.queries_per_device
                self._runners[size] = Runner(model.family, size, slots, self._devices)
            raws = raw_predictions(
                self._runners[size],
                self._weights,
                requests,
                store=False,
                can_reject=model.can_reject,
                all_instances=options.all_instances,
            )
            answers = []
            for each in batch:
                own = [
                    explanation(raw.blanked() if each.is_blank else raw)
                    for raw in itertools.islice(raws, len(each.texts))
                ]
                if options.segmenter:
                    own = _with_masks(own, each.photo.image, options.segmenter)
                answers.append(own)
            return answers

    def _warn(self, results: Sequence[Result], warned: set[str]) -> None:
        """Logs what a caller who reads only `found` would miss. `warned` holds what was said."""
        notes = [_CANNOT_REJECT] if results and not self._model.can_reject else []
        for result in results:
            notes += [f"Read {typo!r} as {word!r}." for typo, word in result.corrections.items()]
            if result.status == "not_understood":
                words = some_of(result.unchecked, _WORDS_LISTED)
                cause = (
                    f"it can't check {words}" if result.unchecked else "it names nothing to find"
                )
                notes.append(f"The model didn't understand {brief(result.query)}: {cause}.")
        for note in notes:
            if note not in warned:
                warned.add(note)
                logger.warning(note)


def _with_masks(
    explanations: Sequence[Explanation], image: Image.Image, segmenter: sam.Segmenter
) -> list[Explanation]:
    boxes = list(dict.fromkeys(box for each in explanations for box in each.result.boxes))
    masks = dict(zip(boxes, segmenter.masks(image, boxes), strict=True))

    def with_masks(result: Result) -> Result:
        return dataclasses.replace(result, masks=[masks[box] for box in result.boxes])

    return [dataclasses.replace(each, result=with_masks(each.result)) for each in explanations]


def check_queries(queries: Queries) -> list[str]:
    """Checks one query or several.

    Args:
        queries: A query, or any iterable of them.

    Returns:
        The queries as a list.

    Raises:
        InputError: One of them is no string, is empty, or is too long.
    """
    texts = [queries] if isinstance(queries, str) else list(queries)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise InputError(f"Query {number} is {text!r}; expected a string.")
        parse_query(text, f"Query {number}")
    return texts


def check_options(threshold: float, top_k: int | None, batch_size: int | None = None) -> None:
    """Raises an `InputError` for a threshold that is no probability, or a count below 1."""
    if not (isinstance(threshold, numbers.Real) and 0 <= float(threshold) <= 1):
        raise InputError(f"threshold is {threshold!r}; expected a probability from 0 to 1.")
    for name, count in {"top_k": top_k, "batch_size": batch_size}.items():
        if count is not None and not (isinstance(count, numbers.Integral) and count >= 1):
            raise InputError(f"{name} is {count!r}; expected a whole number from 1 up.")


@dataclasses.dataclass(frozen=True, eq=False)
class LoadedPhoto(Photo):
    """A photo that has been decoded already."""

    image: Image.Image

    def load(self) -> Image.Image:
        return self.image

    def read(self) -> bytes:
        return encode(self.image, "PPM")  # It is lossless, and no more work than a copy.


class _Opened(NamedTuple):
    photo: LoadedPhoto
    texts: list[str]
    is_blank: bool


def _open(place: int, image: ImageLike | Photo, queries: Queries, name: str) -> _Opened:
    texts = check_queries(queries)
    pixels = image.load() if isinstance(image, Photo) else load_image(image)
    if is_blank := bool(texts) and is_featureless(pixels):
        name = image.name if isinstance(image, Photo) else name
        logger.warning("%s is blank or noise, so every query has a probability of 0.", name)
    return _Opened(LoadedPhoto(f"image {place}", pixels), texts, is_blank)


def _open_ahead(
    requests: Iterable[tuple[ImageLike | Photo, Queries]], ahead: int
) -> Iterator[_Opened | InputError]:
    """Reads and decodes the next few photos in threads, while the model works."""

    def attempt(place: int, image: ImageLike | Photo, queries: Queries) -> _Opened | InputError:
        try:
            return _open(place, image, queries, f"Image {place}")
        except InputError as error:
            return error

    pending: collections.deque[concurrent.futures.Future] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(min(ahead, _MAX_DECODERS)) as pool:
        for place, (image, queries) in enumerate(requests, 1):
            pending.append(pool.submit(attempt, place, image, queries))
            if not isinstance(image, str | os.PathLike | bytes | Photo):
                pending[-1].result()  # The caller may close a file, or refill an array, next.
            if len(pending) > ahead:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
