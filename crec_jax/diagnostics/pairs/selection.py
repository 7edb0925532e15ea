"""Choosing among verified pairs, so that the words alone don't give an answer away.

Two prompts on one image are kept only with a twin: a pair on another image with the same two
prompts and the opposite answers. Where the world has no exact twin (few cups are under a table),
the twin has the same two values and other nouns. One prompt on two images is its own twin.
"""

import collections
import random
from collections.abc import Hashable, Sequence

from crec_jax.diagnostics.pairs.verify import Verified

# Nothing is likelier to be on the left than on the right, so these need no twin with their nouns.
_SYMMETRIC = ("side", "across")
# For these the noun says too much (one toilet, never a giraffe) to do without an exact twin.
_EXACT_ONLY = ("count", "plurality", "presence")


def select(
    wanted: Sequence[Verified],
    reserve: Sequence[Verified],
    per_factor: int,
    rng: random.Random,
    exact_only: bool = False,
) -> list[Verified]:
    """As many of `wanted` as have room and a twin, which may come from `reserve`."""
    room = _Room(per_factor)
    wanted = _templates_in_turn(wanted, rng)
    chosen = []
    for is_exact in (True,) if exact_only else (True, False):
        twins = collections.defaultdict(list)
        for item in [*reserve, *reversed(wanted)]:  # Taken from the end.
            if item.proposal.mode == "prompt":
                twins[_wording(item, is_exact), item.true_claim[1:]].append(item)
        for item in wanted:
            if not room.fits(item):
                continue
            group = [item]
            if item.proposal.mode == "prompt":
                false = next(c for c in item.proposal.claims if c != item.true_claim)
                waiting = twins[_wording(item, is_exact), false[1:]]
                twin = _take_twin(waiting, item, room)
                if twin is None:
                    continue
                group.append(twin)
            for member in group:
                room.take(member)
                checklist = member.checklist | {"no_language_prior": is_exact}
                chosen.append(member._replace(checklist=checklist))
    return chosen


class _Room:
    """Keeps each picture to its share of a factor, and to one pair for each topic and mode."""

    def __init__(self, per_factor: int) -> None:
        self._per_factor = per_factor
        self._counts: collections.Counter[Hashable] = collections.Counter()
        self._asked: set[Hashable] = set()

    def fits(self, item: Verified) -> bool:
        has_room = self._counts[item.proposal.picture, item.proposal.factor] < self._per_factor
        return has_room and self._subject(item) not in self._asked

    def take(self, item: Verified) -> None:
        self._counts[item.proposal.picture, item.proposal.factor] += 1
        self._asked.add(self._subject(item))
        if item.proposal.mode == "mined":  # Or the partner would make the same pair in reverse.
            partner = item.proposal._replace(picture=item.pictures[1])
            self._asked.add(self._subject(item._replace(proposal=partner)))

    @staticmethod
    def _subject(item: Verified) -> Hashable:
        proposal = item.proposal
        kind, *nouns = proposal.first.topic
        # One each a picture: absence is too easy to fill a suite with, and mining too loose.
        is_single = kind == "presence" or proposal.mode == "mined"
        named = frozenset(() if is_single else nouns)
        return proposal.picture, proposal.factor, proposal.mode, kind, named


def _wording(item: Verified, is_exact: bool) -> Hashable:
    first, second = item.proposal.claims
    kind = first.topic.kind
    has_nouns = kind in _EXACT_ONLY or (is_exact and kind not in _SYMMETRIC)
    return first.topic if has_nouns else kind, frozenset([first[1:], second[1:]])


def _take_twin(waiting: list[Verified], item: Verified, room: _Room) -> Verified | None:
    for index in reversed(range(len(waiting))):
        if not room.fits(waiting[index]):
            del waiting[index]
        elif waiting[index].proposal.picture is not item.proposal.picture:
            return waiting.pop(index)
    return None


def _templates_in_turn(items: Sequence[Verified], rng: random.Random) -> list[Verified]:
    """Each picture's templates take turns, best pair first, so that no template fills its room."""
    shuffled = rng.sample(items, len(items))
    shuffled.sort(key=lambda item: -sum(item.checklist.values()))
    turns: collections.Counter[Hashable] = collections.Counter()

    def turn(item: Verified) -> int:
        proposal = item.proposal
        template = proposal.picture, proposal.factor, proposal.mode, proposal.first.topic.kind
        turns[template] += 1
        return turns[template]

    return sorted(shuffled, key=turn)
