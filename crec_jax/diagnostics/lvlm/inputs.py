"""An LVLM adapter's training batches: the hidden states of a suite's sides, below the adapter.

The frozen layers run once for each side, and their output is cached. Axis names are those of
`host.py`, with P for pairs.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import grain
import jax
import numpy as np
import tqdm
from jaxtyping import Bool, Int
from ml_collections import ConfigDict

from crec_jax.diagnostics.lvlm.host import Host, LowerStates, States, adapted_ids
from crec_jax.diagnostics.suite import Pair, Side, read_suite
from crec_jax.models.regularizers import FACTOR_STREAMS
from input_pipeline.cache import content_key
from input_pipeline.dataset import portable_key
from input_pipeline.errors import InputError
from input_pipeline.loader import Layout
from input_pipeline.records import Photo

MAX_TOKENS = 256  # Every side is padded to the longest, so one essay would slow each step.


class Turn(NamedTuple):
    """One side as tokens."""

    photo: Photo
    inputs: tuple[int, ...]  # The tokens that pass the adapter.
    last: int  # The position of the question's last token among them.
    answer: tuple[int, ...]


class PairBatch(NamedTuple):
    """One step's input. Every array starts with the devices, and a pair's sides are neighbours."""

    states: States
    answer: Int[np.ndarray, "2*P A"]
    answer_mask: Bool[np.ndarray, "2*P A"]
    edited: Int[np.ndarray, " P"]  # The index of the stream that the edit should change.


def read_pairs(config: ConfigDict) -> list[Pair]:
    """Reads the training pairs.

    Args:
        config: Its `data.annotations` names the suites.

    Returns:
        The pairs of all suites, in order.

    Raises:
        InputError: A suite is missing or faulty, or a batch wouldn't hold whole pairs.
    """
    if (count := config.train.queries_per_photo) != 2:
        raise InputError(
            f"config.train.queries_per_photo is {count}; an LVLM trains on pairs, so it must be 2."
        )
    if not config.data.annotations:
        raise InputError("An LVLM trains on a suite from `pairs`: give it as --annotations FILE.")
    images = config.data.images or None
    return [pair for path in config.data.annotations for pair in read_suite(path, images)]


def fingerprint(pairs: Sequence[Pair]) -> str:
    """Returns a hash of the pairs and their order, wherever their files lie."""
    content = [
        (pair.factor, portable_key(side.photo), side.prompt, side.sentence or side.answer)
        for pair in pairs
        for side in pair.sides
    ]
    return content_key(repr(content).encode())[:16]


def _turns_of(host: Host, pair: Pair) -> tuple[Turn, Turn]:
    """Tokenizes both sides, with the prompt that `diagnose` uses."""

    def tokenize(side: Side) -> Turn:
        question = host.question_ids(side.prompt)
        answer = tuple(host.answer_ids(host.expected_answer(side)))
        if (length := len(question) + len(answer) - 1) > MAX_TOKENS:
            raise InputError(
                f"The pair {pair.id} has a question and answer of {length} tokens; "
                f"the limit for training is {MAX_TOKENS}. Shorten or remove it."
            )
        return Turn(side.photo, adapted_ids(host, question, answer), len(question) - 1, answer)

    return tokenize(pair.sides[0]), tokenize(pair.sides[1])


class PairBatches:
    """Gives this host's batch for each step, which depends only on the seed and the step."""

    def __init__(
        self, lvlm: Host, layer: int, pairs: Sequence[Pair], layout: Layout, seed: int
    ) -> None:
        """Runs the layers below the adapter on the sides that aren't cached yet.

        Args:
            lvlm: The frozen model.
            layer: The layer that the adapter precedes.
            pairs: The training pairs.
            layout: How each batch is shared among hosts and devices.
            seed: The seed of the shuffle.

        Raises:
            InputError: A side has more than `MAX_TOKENS` tokens.
        """
        turns = [_turns_of(lvlm, pair) for pair in pairs]
        every = list(dict.fromkeys(itertools.chain(*turns)))
        self._states, self._layout = LowerStates(lvlm, layer), layout
        self._length = max(len(turn.inputs) for turn in every)
        self._answer_length = max(len(turn.answer) for turn in every)
        groups: dict[Photo, list[Turn]] = {}
        for turn in every:
            groups.setdefault(turn.photo, []).append(turn)
        lower = lvlm.lower(layer)
        keys: dict[Turn, tuple[str, str]] = {}
        for photo, asked in tqdm.tqdm(groups.items(), "encode", unit="image", mininterval=1):
            visual = lvlm.visual_tokens(photo.load())
            found = self._states.fill(lower, visual, [turn.inputs for turn in asked])
            keys.update(zip(asked, found, strict=True))
        rows = [
            ([(keys[x], x.last, x.answer) for x in both], int(FACTOR_STREAMS[pair.factor]))
            for pair, both in zip(pairs, turns, strict=True)
        ]
        self._order = grain.MapDataset.source(rows).shuffle(seed).repeat()

    def __call__(self, step: int) -> PairBatch:
        layout = self._layout
        share = layout.photos // layout.hosts
        first = step * layout.photos + layout.host * share
        pairs, edited = zip(*(self._order[first + index] for index in range(share)), strict=True)
        keys, lasts, answers = zip(*itertools.chain(*pairs), strict=True)
        mask = np.arange(self._answer_length) < np.array([[len(x)] for x in answers])
        answer = np.zeros(mask.shape, np.int32)
        answer[mask] = np.concatenate(answers)
        states = self._states.read(keys, lasts, self._length)
        batch = PairBatch(states, answer, mask, np.array(edited, np.int32))
        return jax.tree.map(lambda x: x.reshape(layout.devices, -1, *x.shape[1:]), batch)
