"""Splitting records for a run, and checking them before it starts."""

import contextlib
import dataclasses
import hashlib
import logging
import zlib
from collections.abc import Iterable, Sequence

from input_pipeline import fetch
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
    warn_of_copies(photos, (row.photo for rows in evaluation.values() for row in rows))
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


def warn_of_copies(training: Iterable[Photo], evaluation: Iterable[Photo]) -> None:
    """Names training photos whose very file is also evaluated on, under another name."""
    tested = dict.fromkeys(photo for photo in evaluation if photo.is_file)
    trained = [photo for photo in training if photo not in tested]
    if not tested or not trained:
        return
    # Only files of equal length need to be read.
    photos = [*tested, *trained]
    lengths = dict(zip(photos, fetch.in_parallel(lambda p: p.byte_count(), photos), strict=True))
    shared = {lengths[p] for p in tested} & {lengths[p] for p in trained} - {None}
    photos = [photo for photo in photos if lengths[photo] in shared]
    digests = dict(zip(photos, fetch.in_parallel(_digest, photos), strict=True))
    originals = {digest: p for p, digest in digests.items() if digest and p in tested}
    copies = [(p, originals[x]) for p, x in digests.items() if x in originals and p not in tested]
    if copies:
        logger.warning(
            "%d training photo(s) have the same bytes as a photo of an evaluation split, so its "
            "scores will be too high. Remove them: %s.",
            len(copies),
            some_of((f"{copy.name} is {original.name}" for copy, original in copies), 3),
        )


def _digest(photo: Photo) -> str | None:
    with contextlib.suppress(InputError):  # `check_photos` names it, with its row.
        return photo.digest()
    return None


def check_photos(records: Sequence[Record], host: int = 0, hosts: int = 1) -> dict[Photo, str]:
    """Names the missing photos, and boxes outside their photo, in one host's share.

    Returns the digest of each photo in that share.
    """

    def check(group: tuple[Photo, list[Record]]) -> str | InputError:
        photo, rows = group
        try:
            photo = photo.fetched()
            size = photo.size()
        except InputError as error:
            return InputError(f"{rows[0].origin}: {error}")
        try:
            for row in rows:
                for box in row.boxes:
                    clip_to_photo(box, size, row.origin)
        except InputError as error:
            return InputError(str(error))  # Its traceback would hold on to the photo's bytes.
        return photo.digest()

    groups = list(by_photo(records).items())[host::hosts]
    results = fetch.in_parallel(check, groups)
    if faults := [result for result in results if isinstance(result, InputError)]:
        rest = f"\n{len(faults) - 1:,} more photos have such faults." if len(faults) > 1 else ""
        raise InputError(f"{faults[0]}{rest}")
    return {photo: str(digest) for (photo, _), digest in zip(groups, results, strict=True)}


def portable_key(photo: Photo) -> str:
    """The key without its folder, which differs from machine to machine."""
    return str(photo.key).rpartition("/")[2]
