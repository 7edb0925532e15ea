"""One reader per annotation format, all giving the same records."""

import os
from collections.abc import Iterator, Sequence

from etils import epath

from input_pipeline.errors import InputError
from input_pipeline.records import Record
from input_pipeline.sources import files, refer, simrec, tables
from input_pipeline.sources.fields import Fields
from input_pipeline.sources.photos import PhotoFinder, absolute


def read_annotations(
    paths: Sequence[str | os.PathLike[str]], images: str | os.PathLike[str] | None = None
) -> list[Record]:
    """Every record of every split, in the order of the files. No photo file is opened."""
    records: list[Record] = []
    seen = set()
    for path in map(epath.Path, paths):
        if (place := absolute(os.fspath(path))) in seen:
            raise InputError(f"{path} is given twice, which would count its records twice.")
        seen.add(place)
        count = len(records)
        records += _read(path, PhotoFinder(path, images))
        if len(records) == count:
            raise InputError(f"{path} holds no records.")
    return records


def _read(path: epath.Path, photos: PhotoFinder) -> Iterator[Record]:
    if path.is_dir():
        return _read_folder(path)
    match path.suffix.lower():
        case ".json":
            return _read_json(path, photos)
        case ".jsonl" | ".ndjson":
            return tables.read_objects(list(files.json_lines(path)), path, photos)
        case ".csv" | ".tsv" | ".txt":
            return tables.read_csv(path, photos)
        case ".p" | ".pkl" | ".pickle":
            return refer.read(refer.unpickle(path), path, photos)
    if not path.exists():
        raise InputError(f"Can't read {path}: No such file or directory.")
    raise InputError(
        f"{path} is not in a known format; expected .json, .jsonl, .csv, .tsv, a REFER .p file "
        'or a TFDS folder. Save a spreadsheet as "CSV UTF-8".'
    )


def _read_json(path: epath.Path, photos: PhotoFinder) -> Iterator[Record]:
    content = files.read_json(path)
    if isinstance(content, list):
        rows = [Fields(row, f"{path}, row [{index}]") for index, row in enumerate(content)]
        if rows and "ann_id" in rows[0] and "sentences" in rows[0]:
            return refer.read(content, path, photos)
        if rows and "iid" in rows[0]:
            raise InputError(f'{path} has rows but no splits; expected {{"train": [rows]}}.')
        return tables.read_objects(rows, path, photos)
    if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
        raise InputError(
            f"{path} is a COCO file, which has no referring expressions. "
            "Give the file that has them, such as refs(unc).p or grefs(unc).json."
        )
    return simrec.read(content, path, photos)


def _read_folder(folder: epath.Path) -> Iterator[Record]:
    if not (folder / "dataset_info.json").exists():
        raise InputError(
            f"{folder} is a folder without dataset_info.json. Give an annotation file, the output "
            "of `pack`, or a TFDS version folder such as ref_coco/refcoco_unc/1.1.0."
        )
    # Importing TFDS takes seconds, which the other formats needn't pay.
    from input_pipeline.sources import packed, prepared, ref_coco

    info = prepared.read_info(folder)
    if info.name == packed.NAME:
        return packed.read(info)
    if info.name == ref_coco.NAME:
        return ref_coco.read(info)
    raise InputError(
        f"{folder} holds the TFDS data set {info.name}; expected ref_coco or the output of `pack`."
    )
