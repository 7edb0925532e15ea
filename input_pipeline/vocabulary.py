"""The words that a model knows. It is stored in the workdir, and travels with the weights."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from input_pipeline.featurizer import Arrays
from input_pipeline.records import Record
from input_pipeline.text import Words, mirror_words


class Vocabulary:
    """Numbers words from 1. Padding and unknown words are 0, and masked.

    There is no token for unknown words, which a model could learn to read as "counterfactual".
    """

    def __init__(self, words: Iterable[str]) -> None:
        self.words = list(dict.fromkeys(words))
        self._ids = {word: index for index, word in enumerate(self.words, 1)}

    def __len__(self) -> int:
        return len(self.words) + 1

    def encode(self, queries: Sequence[Words], length: int) -> Arrays:
        """`tokens` and `word_mask`, cut or padded to `length` words."""
        tokens = np.zeros((len(queries), length), np.int32)
        for row, query in zip(tokens, queries, strict=True):
            row[: len(query)] = [self._ids.get(word, 0) for word in query[:length]]
        return {"tokens": tokens, "word_mask": tokens > 0}


def words_of(records: Iterable[Record]) -> list[str]:
    """The words of true and counterfactual queries and their mirror images, commonest first."""
    counts = collections.Counter(
        word
        for record in records
        for query in (record.query, *record.counterparts)
        for word in query
    )
    words = tuple(sorted(counts, key=lambda word: (-counts[word], word)))
    return list(dict.fromkeys(words + mirror_words(words)))
