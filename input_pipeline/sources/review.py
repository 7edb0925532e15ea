"""Checks on records as a whole, whatever format they came in."""

import collections
import itertools
import logging
from collections.abc import Iterable, Sequence

from input_pipeline import boxes
from input_pipeline.errors import InputError, brief
from input_pipeline.records import Photo, Record

logger = logging.getLogger(__name__)

# Boxes that all end by 100 are suspect once they come near it, on photos that are well beyond it.
_PERCENT_REACH, _PERCENT_LIMIT, _ROOMY_SIDE = 55, 101, 150
_SURE_BOXES = 4  # This many different boxes, on several photos, are no coincidence.


def check_boxes(records: Sequence[Record], may_be_percent: bool) -> None:
    """Refuses one file's boxes if they have no area or aren't in pixels."""
    for record in records:
        for box in record.boxes:
            boxes.check_box(box, record.origin)
    if may_be_percent:
        check_not_percent(
            ((box, record.photo) for record in records for box in record.boxes),
            next((record.origin for record in records if record.box), ""),
            "Convert them to pixels or, for a table, give --columns units=percent. If they are "
            "pixels, give --columns units=pixels.",
        )


def check_not_percent(placed: Iterable[tuple[boxes.Box, Photo]], origin: str, remedy: str) -> None:
    """Refuses a file's boxes if they look like percent, or warns if they are too few to tell."""
    if not (found := like_percent(placed)):
        return
    message = (
        f"{origin}: every box of this file ends within 100 of the corner of a larger photo, so "
        f"they look like percent. {remedy}"
    )
    if len(found) >= _SURE_BOXES and len(set(found.values())) > 1:
        raise InputError(message)
    logger.warning("%s", message)


def like_percent(placed: Iterable[tuple[boxes.Box, Photo]]) -> dict[boxes.Box, Photo]:
    """The different boxes with their photos, if together they look like percent; else none."""
    found = {}
    for box, photo in placed:
        if max(box) > _PERCENT_LIMIT:
            return {}
        found[box] = photo
    if len(found) < 2 or min(max(box[axis] for box in found) for axis in (2, 3)) < _PERCENT_REACH:
        return {}
    photos = list(dict.fromkeys(found.values()))[:_SURE_BOXES]
    try:
        return found if min(min(photo.size()) for photo in photos) >= _ROOMY_SIDE else {}
    except InputError:  # A missing photo is named when it is needed.
        return {}


def without_repeats(records: list[Record]) -> list[Record]:
    """Leaves out each plain row that a pair repeats as its true row."""
    paired = collections.Counter(_identity(r) for r in records if r.box and r.counterparts)
    kept = []
    for record in records if paired else ():
        if record.box and not record.counterparts and paired[key := _identity(record)]:
            paired[key] -= 1
        else:
            kept.append(record)
    if not paired or len(kept) == len(records):
        return records
    logger.info("%d true rows are also in a pair, and count once.", len(records) - len(kept))
    return kept


def _identity(record: Record) -> object:
    corners = tuple(round(value, 1) for value in itertools.chain(*sorted(record.boxes)))
    return record.photo.key, record.split, record.query, corners


def warn_of_contradictions(records: Sequence[Record]) -> None:
    """Names a query that has two answers on one photo."""
    first_rows: dict[object, Record] = {}
    clashes = [
        (first, record)
        for record in records
        if (first := first_rows.setdefault((record.photo.key, record.query), record)) is not record
        and not _agree(first.boxes, record.boxes)
    ]
    for is_verdict, cause in (
        (True, "one has a box, and the other says that nothing fits"),
        (False, "they box different objects. If it means all, list them in one row's boxes_xyxy"),
    ):
        if found := [(a, b) for a, b in clashes if (not a.box or not b.box) == is_verdict]:
            first, second = found[0]
            logger.warning(
                "%d row(s) contradict an earlier one. %s and %s both ask for %s on one photo: %s.",
                len(found),
                first.origin,
                second.origin,
                brief(" ".join(first.query)),
                cause,
            )


def _agree(first: Sequence[boxes.Box], second: Sequence[boxes.Box]) -> bool:
    if len(first) != len(second):
        return False
    return first == second or bool((boxes.iou(sorted(first), sorted(second)) >= 0.5).all())
