"""Chooses among safe edits so that words are as common in negatives as in true queries.

For every word and word pair, the surplus is how much more often it stands in true queries than
in negatives. Twice the surplus over its count is about the weight that a naive Bayes classifier
would give it. Coordinate descent picks, for each attribute word, the edit that such a classifier
is least sure of, and leaves out those that it would still get right. The spare
negatives are then chosen in the same way, as if each were one more pair.
"""

import collections
import itertools
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tqdm

from crec_jax.generation.edits import Edit
from input_pipeline.records import AttributeType
from input_pipeline.text import Words

_SWEEPS = 4
_SPARE_SWEEPS = 2
_MAX_USES = 3  # Pairs on one word of an expression.
_SMOOTHING = 4  # Added to each count, so that rare words don't dominate.
# A margin is the gap between a pair's two logits. Below 0, the pair offsets what others give away.
# These are the largest that are kept, tuned on RefCOCO to cover 70% of its expressions:
_FIRST_MARGIN = 2.1  # for the first pair of an expression that somebody wrote,
_MARGIN = 0.5  # for any other pair, and for a spare,
_REPEAT_MARGIN = -0.3  # for a further edit of the same word,
_HEAD_NOUN_MARGIN = -2.5  # and for a head noun beside other pairs.

_Feature = str | tuple[str, str]
_Edits = tuple[Edit, ...]
_Rated = tuple[float, float, Edit]  # The cost, the margin and the edit.


class Option(NamedTuple):
    """A safe edit, with a penalty in logits for being risky or easy."""

    edit: Edit
    penalty: float


class Choice(NamedTuple):
    """The edits to make pairs of, and the next best."""

    edits: tuple[Edit, ...]
    spares: tuple[Edit, ...]


def choose(
    queries: Sequence[Words],
    options: Sequence[Sequence[Option]],
    written: int,
    max_pairs: int | None,
    negatives: int,
    rng: random.Random,
) -> list[Choice]:
    """Picks each query's edits from its options, and spares to make up `negatives` in all.

    The first `written` queries are people's own, and worth some imbalance to keep.
    """
    ledger = _Ledger(queries)
    options = [
        [ledger.with_rarity(q, o) for o in own] for q, own in zip(queries, options, strict=True)
    ]
    order = [index for index in range(len(queries)) if options[index]]

    def descend(pick: Callable[[int, list[_Rated]], _Edits], sweeps: int) -> list[_Edits]:
        chosen: list[_Edits] = [()] * len(queries)
        for _ in range(sweeps):
            rng.shuffle(order)
            for index in order:
                ledger.book(queries[index], chosen[index], -1)
                chosen[index] = pick(index, ledger.rate(queries[index], options[index]))
                ledger.book(queries[index], chosen[index], +1)
                progress.update()
        return chosen

    total = (_SWEEPS + _SPARE_SWEEPS) * len(order)
    with tqdm.tqdm(total=total, desc="Balancing", mininterval=2) as progress:
        edits = descend(lambda i, rated: _pick_edits(rated, i < written)[:max_pairs], _SWEEPS)
        spares = descend(lambda i, rated: _pick_spares(rated, edits[i], negatives), _SPARE_SWEEPS)
    return list(map(Choice, edits, spares))


def _pick_edits(rated: Sequence[_Rated], is_written: bool) -> _Edits:
    edits: list[Edit] = []
    uses: dict[int, int] = {}
    for _, margin, edit in rated:
        used = uses.get(edit.position, 0)
        if not edits:
            limit = _FIRST_MARGIN if is_written else _MARGIN
        elif edit.type == AttributeType.HEAD_NOUN:
            limit = _HEAD_NOUN_MARGIN
        else:
            limit = _REPEAT_MARGIN if used else _MARGIN
        if margin < limit and used < _MAX_USES:
            edits.append(edit)
            uses[edit.position] = used + 1
    return tuple(edits)


def _pick_spares(rated: Sequence[_Rated], edits: _Edits, negatives: int) -> _Edits:
    fair = (edit for _, margin, edit in rated if margin < _MARGIN and edit not in edits)
    return tuple(itertools.islice(fair, max(negatives - len(edits), 0))) if edits else ()


class _Ledger:
    """Each feature's logit for "true", which follows its surplus in the chosen pairs."""

    def __init__(self, queries: Sequence[Words]) -> None:
        self._counts: collections.Counter[_Feature] = collections.Counter()
        self._logits: dict[_Feature, float] = {}
        for query in queries:
            self._counts.update(query)
            self._counts.update(zip(("", *query), (*query, ""), strict=True))

    def book(self, query: Words, edits: Sequence[Edit], sign: int) -> None:
        """Adds pairs, or with a sign of -1 takes them back."""
        for position, new, _ in edits:
            for word, surplus in ((query[position], sign), (new, -sign)):
                for feature in _features(query, position, word):
                    shift = 2 * surplus * self._step(feature)
                    self._logits[feature] = self._logits.get(feature, 0) + shift

    def with_rarity(self, query: Words, option: Option) -> Option:
        """Adds to the penalty how far one use of the new word would shift the logits."""
        features = _features(query, option.edit.position, option.edit.word)
        return Option(option.edit, option.penalty + sum(map(self._step, features)))

    def rate(self, query: Words, options: Sequence[Option]) -> list[_Rated]:
        """The options, cheapest first."""
        logit, padded, rated = self._logits.get, ("", *query, ""), []
        for position, group in itertools.groupby(options, lambda option: option.edit.position):
            before, old, after = padded[position : position + 3]
            true = logit(old, 0) + logit((before, old), 0) + logit((old, after), 0)
            for edit, penalty in group:  # `_features` is written out, as this loop sets the pace.
                new = edit.word
                margin = true - logit(new, 0) - logit((before, new), 0) - logit((new, after), 0)
                rated.append((margin + penalty, margin, edit))
        return sorted(rated)

    def _step(self, feature: _Feature) -> float:
        return 1 / (self._counts.get(feature, 0) + _SMOOTHING)


def _features(query: Words, position: int, word: str) -> tuple[_Feature, ...]:
    before = query[position - 1] if position else ""
    after = query[position + 1] if position + 1 < len(query) else ""
    return word, (before, word), (word, after)
