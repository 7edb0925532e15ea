"""Lets a trained model strike out the edits that it finds in their photo."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import tqdm

from crec_jax.generation.balance import Option
from input_pipeline.errors import InputError
from input_pipeline.records import Photo, Record


class Model(Protocol):
    """A `Predictor`, which the caller brings: generating without a veto needs no JAX."""

    def predict_many(
        self, requests: Iterable[tuple[Photo, Iterable[str]]], threshold: float
    ) -> Iterable[Sequence[Any] | InputError]:
        """Each photo's results."""


class Veto(NamedTuple):
    """A model, and the probability from which its "found" counts."""

    predictor: Model
    threshold: float

    def apply(
        self, records: Sequence[Record], options: Sequence[Sequence[Option]]
    ) -> list[list[Option]]:
        """Each record's options, without those that the model sees. A photo is read once."""
        asked: dict[Photo, dict[str, None]] = {}
        for record, own in zip(records, options, strict=True):
            for option in own:
                asked.setdefault(record.photo, {})[_text(record, option)] = None
        answers = self.predictor.predict_many(asked.items(), self.threshold)
        seen: dict[Photo, dict[str, list[str]]] = {}
        with tqdm.tqdm(asked, "Vetoing", unit="photo", mininterval=2) as photos:
            for photo, results in zip(photos, answers, strict=True):
                seen[photo] = _found(results)
        return [
            [option for option in own if not _is_seen(record, option, seen[record.photo])]
            for record, own in zip(records, options, strict=True)
        ]


def _found(results: Sequence[Any] | InputError) -> dict[str, list[str]]:
    """The queries that were found, each with the words that the model couldn't judge."""
    if isinstance(results, InputError):
        raise InputError(f"--veto needs the photos (see --images). {results}") from results
    return {result.query: result.unchecked for result in results if result.found}


def _is_seen(record: Record, option: Option, found: Mapping[str, list[str]]) -> bool:
    """A model that doesn't know the new word has only found the rest of the query."""
    text = _text(record, option)
    return text in found and option.edit.word not in found[text]


def _text(record: Record, option: Option) -> str:
    return " ".join(option.edit.apply(record.query))
