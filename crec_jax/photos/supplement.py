"""Pairs that RefCOCO and one-word edits lack: plain names, absent things, and wrong sides.

False queries are worded as true ones are, so that the text alone doesn't give the label away.
"""

import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence

from crec_jax.generation import lexicon
from input_pipeline.boxes import Size
from input_pipeline.records import AttributeType, Photo, Record, by_photo
from input_pipeline.sources.instances import Instance, PhotoInstances
from input_pipeline.text import Words, mirror_words, split_words

Pair = tuple[Record, Record]

_NOUN, _LOCATION = AttributeType.HEAD_NOUN, AttributeType.ABSOLUTE_LOCATION
_MIN_AREA = 0.02  # Of the photo, for an object that is asked for by name.

# For each axis: its two ends, how far from the middle an object must be, and the wordings.
_SIDES = (
    (("left", "right"), 0.15, ("{side} {}", "{} {side}", "{} on {side}", "{} on the {side}")),
    (("top", "bottom"), 0.22, ("{side} {}", "{} {side}", "{} at {side}", "{} at the {side}")),
)
_PLACED_SHARE = 0.5


def supplement(
    expressions: Sequence[Record],
    pairs: Sequence[Record],
    instances: Mapping[int, PhotoInstances],
    seed: int,
) -> list[Pair]:
    """Pairs for objects that a name singles out, for expressions without one, and for sides."""
    rng = random.Random(seed)
    groups = by_photo(expressions)
    known = {photo: instances[photo.key] for photo in groups if photo.key in instances}  # type: ignore[index]
    present = {photo: _concepts(groups[photo], found) for photo, found in known.items()}
    names = [row for photo, found in known.items() for row in _named(groups[photo][0], found, rng)]
    paired = {(row.photo, row.query) for row in pairs}
    unpaired = [r for r in expressions if r.photo in known and (r.photo, r.query) not in paired]
    categories = {x.category_id: x.category for found in known.values() for x in found.objects}
    borrowed = [
        pair
        for true, lenders in ((names, names), (unpaired, expressions))
        for pair in _borrow(true, _subjects(lenders, categories), present, rng)
    ]
    placeless = [row for row in (*names, *expressions) if row.photo in known and _is_placeless(row)]
    chosen = rng.sample(placeless, int(_PLACED_SHARE * len(placeless)))
    return borrowed + [pair for row in chosen for pair in _placed(row, known[row.photo].size, rng)]


def _concepts(rows: Sequence[Record], found: PhotoInstances) -> set[str]:
    """Whatever the photo may hold, by its objects and by what people said of it."""
    concepts = [lexicon.concept_of_category(thing.category) for thing in found.objects]
    concepts += [entry.concept for row in rows for entry in lexicon.entries_of(row.query) if entry]
    return set().union(*map(lexicon.overlapping, concepts))


def _named(like: Record, found: PhotoInstances, rng: random.Random) -> Iterator[Record]:
    """Objects that are by far the largest of their category."""
    for thing in found.objects:
        rivals = [x for x in found.objects if x.category == thing.category and x is not thing]
        floor = max([_MIN_AREA * found.size[0] * found.size[1], *(3 * _area(x) for x in rivals)])
        if _area(thing) > floor and not thing.is_crowd:
            query = split_words(rng.choice(["", "", "the "]) + thing.category)
            yield Record(like.photo, query, thing.box, like.split, category_id=thing.category_id)


def _subjects(
    rows: Sequence[Record], categories: Mapping[int, str]
) -> list[tuple[Words, int, str]]:
    """The queries that name their object's category, with that word's place and the concept."""
    subjects = []
    for row in rows:
        concept = lexicon.concept_of_category(categories.get(row.category_id or 0, ""))
        for place, entry in enumerate(lexicon.entries_of(row.query)):
            if entry and entry.concept in lexicon.overlapping(concept):
                subjects.append((row.query, place, concept))
                break
    return subjects


def _borrow(
    true: Sequence[Record],
    subjects: Sequence[tuple[Words, int, str]],
    present: Mapping[Photo, set[str]],
    rng: random.Random,
) -> Iterator[Pair]:
    """Gives true rows another photo's query about something that their own photo lacks.

    A query is lent once at most, or rare things would be false more often than true.
    """
    waiting = rng.sample(true, len(true))
    for query, place, concept in rng.sample(subjects, min(len(subjects), len(true))):
        index = next(
            (i for i, row in enumerate(waiting) if concept not in present[row.photo]), None
        )
        if index is not None:
            row = waiting.pop(index)
            false = Record(row.photo, query, None, row.split, (row.query,), place, _NOUN)
            yield dataclasses.replace(row, counterparts=(query,)), false


def _is_placeless(row: Record) -> bool:
    """Whether a query singles its object out by looks alone, so that no other object fits it."""
    types = {entry.group.type for entry in lexicon.entries_of(row.query) if entry}
    has_side = mirror_words(row.query) != row.query
    return _NOUN in types and _LOCATION not in types and not has_side


def _placed(row: Record, size: Size, rng: random.Random) -> Iterator[Pair]:
    """Adds the side that the object is on, and then the opposite one."""
    assert row.box
    for axis, (ends, margin, wordings) in enumerate(_SIDES):
        offset = (row.box[axis] + row.box[axis + 2]) / 2 / size[axis] - 0.5
        if abs(offset) > margin:
            wording = rng.choice(wordings[row.query[0] in ("a", "an", "the") :])
            true, false = (
                split_words(wording.format(" ".join(row.query), side=side))
                for side in (ends[::-1] if offset > 0 else ends)
            )
            place = 0 if true[0] != false[0] else len(true) - 1
            yield (
                Record(row.photo, true, row.box, row.split, (false,), place, _LOCATION),
                Record(row.photo, false, None, row.split, (true,), place, _LOCATION),
            )


def _area(thing: Instance) -> float:
    return (thing.box[2] - thing.box[0]) * (thing.box[3] - thing.box[1])
