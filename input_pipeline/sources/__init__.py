"""One reader per annotation format, all giving the same records."""

import os
from collections.abc import Sequence

from etils import epath

from input_pipeline.records import Record
from input_pipeline.sources import files, simrec
from input_pipeline.sources.photos import PhotoFinder


def read_annotations(
    paths: Sequence[str | os.PathLike[str]], images: str | os.PathLike[str] | None = None
) -> list[Record]:
    """Every record of every split, in the order of the files. No photo is opened."""
    records: list[Record] = []
    for path in map(epath.Path, paths):
        records += simrec.read(files.read_json(path), path, PhotoFinder(path, images))
    return records
