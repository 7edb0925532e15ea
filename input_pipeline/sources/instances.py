"""COCO's instances.json: every annotated object of every photo."""

import os
from typing import NamedTuple

from etils import epath

from input_pipeline.boxes import Box, Size
from input_pipeline.sources import files
from input_pipeline.sources.fields import Fields


class Instance(NamedTuple):
    """One object."""

    id: int  # The annotation's id, which REFER calls `ann_id`.
    box: Box  # COCO has a few boxes without area; they are kept.
    category_id: int
    category: str
    is_crowd: bool


class PhotoInstances(NamedTuple):
    """What COCO knows of one photo."""

    size: Size
    objects: list[Instance]
    file_name: str | None = None


def read_instances(path: str | os.PathLike[str]) -> dict[int, PhotoInstances]:
    """Maps each image id to the photo's size and objects."""
    return parse_instances(Fields(files.read_json(epath.Path(path)), os.fspath(path)))


def parse_instances(file: Fields) -> dict[int, PhotoInstances]:
    """`read_instances`, for a file that is already parsed."""
    categories = {row.integer("id"): row.text("name") for row in file.rows("categories")}
    photos = {
        row.integer("id"): PhotoInstances(
            (row.integer("width"), row.integer("height")),
            [],
            row.text("file_name") if row.values.get("file_name") else None,
        )
        for row in file.rows("images")
    }
    for row in file.rows("annotations"):
        image_id, category_id = row.integer("image_id"), row.integer("category_id")
        if image_id not in photos:
            raise row.wrong("image_id", "the id of one of the file's images")
        if category_id not in categories:
            raise row.wrong("category_id", "the id of one of the file's categories")
        is_crowd = bool(row.optional_integer("iscrowd", range(2)))
        photos[image_id].objects.append(
            Instance(
                row.integer("id"), row.coco_box(), category_id, categories[category_id], is_crowd
            )
        )
    return photos
