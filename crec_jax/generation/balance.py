"""Chooses among safe edits so that words are as common in negatives as in true queries.

For every word and word pair, the surplus is how much more often it stands in true queries than
in negatives. Twice the surplus over its count is about the weight that a naive Bayes classifier
would give it. Coordinate descent picks, for each attribute word, the edit that such a classifier
is least sure of, and leaves out those that it would still get right.
"""

import collections
import random
from collections.abc import Sequence
from typing import NamedTuple

import tqdm

from crec_jax.generation.edits import Edit
from input_pipeline.text import Words

_SWEEPS = 4
_SMOOTHING = 4  # Added to each count, so that rare words don't dominate.
_MAX_MARGIN = 1.5  # The largest gap between a pair's two logits that is kept.

_Feature = str | tuple[str, str]


class Option(NamedTuple):
    """A safe edit, with a penalty in logits for being risky or easy."""

    edit: Edit
    penalty: float


class Choice(NamedTuple):
    """The edits to make pairs of, on different words, and the next best."""

    edits: tuple[Edit, ...]
    spares: tuple[Edit, ...]


def choose(
    queries: Sequence[Words],
    options: Sequence[Sequence[Option]],
    max_pairs: int | None,
    spares: int,
    rng: random.Random,
) -> list[Choice]:
    """Picks each query's edits from its options."""
    ledger = _Ledger(queries)
    choices = [Choice((), ())] * len(queries)
    order = [index for index in range(len(queries)) if options[index]]
    with tqdm.tqdm(total=_SWEEPS * len(order), desc="Balancing", mininterval=2) as progress:
        for _ in range(_SWEEPS):
            rng.shuffle(order)
            for index in order:
                query = queries[index]
                ledger.book(query, choices[index].edits, -1)
                choices[index] = _choose_for(query, options[index], ledger, max_pairs, spares)
                ledger.book(query, choices[index].edits, +1)
                progress.update()
    return choices


def _choose_for(
    query: Words, options: Sequence[Option], ledger: "_Ledger", max_pairs: int | None, spares: int
) -> Choice:
    originals = {p: ledger.weigh(query, p, query[p]) for p in {o.edit.position for o in options}}
    ranked = []
    for edit, penalty in options:
        old_logit, _ = originals[edit.position]
        new_logit, rarity = ledger.weigh(query, edit.position, edit.word)
        margin = old_logit - new_logit
        ranked.append((margin + rarity + penalty, margin, edit))
    ranked.sort()
    best: dict[int, Edit] = {}
    for _, margin, edit in ranked:
        if margin < _MAX_MARGIN:
            best.setdefault(edit.position, edit)
    edits = tuple(best.values())[:max_pairs]
    return Choice(edits, tuple(edit for *_, edit in ranked if edit not in edits)[:spares])


class _Ledger:
    """Each feature's count in the split's true queries, and its surplus in the chosen pairs."""

    def __init__(self, queries: Sequence[Words]) -> None:
        self._counts: collections.Counter[_Feature] = collections.Counter()
        self._surplus: collections.Counter[_Feature] = collections.Counter()
        for query in queries:
            self._counts.update(query)
            self._counts.update(zip(("", *query), (*query, ""), strict=True))

    def book(self, query: Words, edits: Sequence[Edit], sign: int) -> None:
        """Adds pairs, or with a sign of -1 takes them back."""
        for position, word, _ in edits:
            for feature in _features(query, position, query[position]):
                self._surplus[feature] += sign
            for feature in _features(query, position, word):
                self._surplus[feature] -= sign

    def weigh(self, query: Words, position: int, word: str) -> tuple[float, float]:
        """The logit for "true" of a word in this place, and how much one use would shift it."""
        logit = rarity = 0.0
        for feature in _features(query, position, word):
            step = 1 / (self._counts.get(feature, 0) + _SMOOTHING)
            logit += 2 * step * self._surplus.get(feature, 0)
            rarity += step
        return logit, rarity


def _features(query: Words, position: int, word: str) -> tuple[_Feature, ...]:
    before = query[position - 1] if position else ""
    after = query[position + 1] if position + 1 < len(query) else ""
    return word, (before, word), (word, after)
