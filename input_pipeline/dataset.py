"""Splitting records for a run, and checking them before it starts."""

import concurrent.futures
import dataclasses
import hashlib
import logging
import zlib
from collections.abc import Sequence

from input_pipeline.boxes import clip_to_photo
from input_pipeline.errors import InputError, some_of
from input_pipeline.records import Photo, Record, by_photo

logger = logging.getLogger(__name__)

# Fewer photos than this say too little about a checkpoint to be worth losing from training.
MIN_HOLDOUT_PHOTOS = 10


@dataclasses.dataclass(frozen=True)
class Dataset:
    """No photo is in two of training, the holdout and evaluation."""

    train: list[Record]
    holdout: list[Record]
    evaluation: dict[str, list[Record]]

    def fingerprint(self) -> str:
        """Identifies the training rows and their order, wherever their files lie."""
        digest = hashlib.sha256()
        for row in self.train:
            box = row.box and tuple(map(float, row.box))
            content = (
                portable_key(row.photo),
                row.query,
                box,
                row.counterparts,
                row.attribute_index,
                *(tuple(map(float, other)) for other in row.more_boxes),
            )
            digest.update(repr(content).encode())
        return digest.hexdigest()[:16]


def by_split(records: Sequence[Record]) -> dict[str, list[Record]]:
    """Groups records by split, keeping their order."""
    splits: dict[str, list[Record]] = {}
    for record in records:
        splits.setdefault(record.split, []).append(record)
    return splits


def split_records(records: Sequence[Record], train_split: str, holdout: float) -> Dataset:
    """Drops training photos that another split has, and holds out a share of the rest."""
    evaluation = by_split(records)
    if train_split not in evaluation:
        raise InputError(
            f"The annotations have no {train_split!r} split, "
            f"only: {some_of(evaluation) or 'none'}. "
            "Name the one to train on with --config.data.train_split."
        )
    train = evaluation.pop(train_split)
    taken = {row.photo for rows in evaluation.values() for row in rows}
    photos = list(by_photo(train))
    if leaked := sum(photo in taken for photo in photos):
        if leaked == len(photos):
            raise InputError(
                f"Every training photo is also in {some_of(evaluation)}; none is left to train on."
            )
        logger.warning(
            "Dropped %d training photos (%d rows) that are also in an evaluation split.",
            leaked,
            sum(row.photo in taken for row in train),
        )
    # By hash, so that a photo stays on its side when the data grows.
    photos = sorted(
        (photo for photo in photos if photo not in taken),
        key=lambda p: zlib.crc32(portable_key(p).encode()),
    )
    count = int(holdout * len(photos))
    held = set(photos[:count] if count >= MIN_HOLDOUT_PHOTOS else ())
    return Dataset(
        train=[row for row in train if row.photo not in taken and row.photo not in held],
        holdout=[row for row in train if row.photo in held],
        evaluation=evaluation,
    )


def check_photos(records: Sequence[Record], host: int = 0, hosts: int = 1) -> None:
    """Names the missing photos, and boxes outside their photo, in one host's share."""

    def fault(group: tuple[Photo, list[Record]]) -> str | None:
        photo, rows = group
        try:
            size = photo.size()
        except InputError as error:
            return f"{rows[0].origin}: {error}"
        try:
            for row in rows:
                for box in row.boxes:
                    clip_to_photo(box, size, row.origin)
        except InputError as error:
            return str(error)
        return None

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        faults = list(filter(None, pool.map(fault, list(by_photo(records).items())[host::hosts])))
    if faults:
        rest = f"\n{len(faults) - 1:,} more photos have such faults." if len(faults) > 1 else ""
        raise InputError(faults[0] + rest)


def portable_key(photo: Photo) -> str:
    """The key without its folder, which differs from machine to machine."""
    return str(photo.key).rpartition("/")[2]
