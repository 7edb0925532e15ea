"""Layouts that list a photo's objects: COCO's, MDETR's, ODVG and LabelMe's."""

import collections
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from input_pipeline import boxes
from input_pipeline.errors import InputError, brief, some_of
from input_pipeline.records import Photo
from input_pipeline.sources import columns
from input_pipeline.sources.entries import FileEntry, merged
from input_pipeline.sources.fields import Fields
from input_pipeline.sources.photos import PhotoFinder

logger = logging.getLogger(__name__)

# Where files in COCO's shape keep phrases. Reading their categories instead would be wrong.
_PHRASES = frozenset(
    name + ending
    for name in (*columns.QUERY, "sent", "ref", "refexp", "description", "querie")
    for ending in ("", "s", "id", "ids")
)


def is_coco(content: Any) -> bool:
    """Whether a JSON value has COCO's shape."""
    return isinstance(content, dict) and {"images", "annotations"} <= content.keys()


def read_coco(content: Any, path: epath.Path, photos: PhotoFinder) -> Iterator[FileEntry]:
    """MDETR's file, with an `images` entry for each sentence, or a detection file."""
    file = Fields(content, str(path))
    images = {row.identifier("id"): row for row in file.rows("images")}
    if len(images) < len(file["images"]):
        raise InputError(f"{path}: two of its images have the same id; give each its own.")
    objects = collections.defaultdict(list)
    for row in file.rows("annotations"):
        if (image_id := row.identifier("image_id")) not in images:
            raise row.wrong("image_id", "the id of one of the file's images")
        objects[image_id].append(row)
    if not objects:
        return
    is_mdetr = any("caption" in row for row in images.values())
    if is_mdetr:
        logger.info("%s: recognised MDETR.", path)
    else:
        _check_no_phrases([file, *images.values(), *(r for x in objects.values() for r in x)])
        logger.info("%s: recognised COCO's detections; each category's name is a query.", path)
        names = {row.integer("id"): row.text("name") for row in file.rows("categories")}
    for image_id, image in images.items():
        photo = (
            photos.by_name(image.text("file_name"), image.origin)
            if "file_name" in image
            else photos.by_id(image.integer("id"))
        )
        if is_mdetr:
            yield from _sentences(image, objects[image_id], photo)
        else:
            yield from merged(_detections(objects[image_id], names, photo))


def _check_no_phrases(rows: Sequence[Fields]) -> None:
    for row in rows:
        names = [name for name in row.values if columns.plain(name) in _PHRASES and row[name]]
        if names:
            raise InputError(
                f"{row.origin}: the file has COCO's shape, but keeps text in "
                f"{some_of(map(brief, names))}, as no known layout does. Convert it to a table "
                "with the columns image, query and box_xywh, or remove those fields to use the "
                "categories' names as queries."
            )


def _detections(rows: list[Fields], names: dict[int, str], photo: Photo) -> Iterator[FileEntry]:
    """A crowd's box is no object's, and COCO has a few boxes without area."""
    for row in rows:
        if (category := row.integer("category_id")) not in names:
            raise row.wrong("category_id", "the id of one of the file's categories")
        box = row.coco_box()
        if not row.optional_integer("iscrowd", range(2)) and box[0] != box[2] and box[1] != box[3]:
            yield FileEntry(photo, names[category], (box,), row, category_id=category)


def _sentences(image: Fields, rows: list[Fields], photo: Photo) -> Iterator[FileEntry]:
    """The caption, or each of its phrases where they point at different objects."""
    caption, source = image["caption"], str(image.values.get("dataset_name")).lower()
    image.text("caption")
    rows = [row for row in rows if not row.values.get("empty")]
    spans = {str(row.values.get("tokens_positive")) for row in rows}
    # In the RefCOCO sets, the tokens are only the head noun of the whole expression.
    if not rows or "refcoco" in source or (len(spans) == 1 and source != "flickr"):
        yield FileEntry(photo, caption, tuple(row.coco_box() for row in rows), image)
        return
    phrases = collections.defaultdict(list)
    for row in rows:
        try:
            phrase = tuple((start, caption[start:end]) for start, end in row["tokens_positive"])
        except (TypeError, ValueError) as error:
            raise row.wrong("tokens_positive", "pairs of places in the caption") from error
        phrases[phrase].append(row.coco_box())
    for phrase, found in phrases.items():
        yield FileEntry(photo, " ".join(words for _, words in phrase), tuple(found), image)


def read_odvg(rows: Sequence[Fields], photos: PhotoFinder) -> Iterator[FileEntry]:
    """Grounding DINO's lines: a caption's regions, or detected instances. Boxes are corners."""
    for row in rows:
        photo = photos.by_name(row.text("filename"), row.origin)
        if "grounding" not in row:
            instances = Fields(row["detection"], row.origin).rows("instances")
            yield from merged(
                FileEntry(photo, one.text("category"), _corners(one), one) for one in instances
            )
            continue
        for region in Fields(row["grounding"], row.origin).rows("regions"):
            if isinstance(parts := region["phrase"], list):
                region.values["phrase"] = " ".join(map(str, parts))
            yield FileEntry(photo, region.text("phrase"), _corners(region), region)


def _corners(row: Fields) -> tuple[boxes.Box, ...]:
    listed = row.items("bbox")
    expected = "four numbers, x1, y1, x2 and y2, or a list of such boxes"
    return tuple(
        boxes.from_corners(row.numbers("bbox", values, 4, expected))
        for values in (listed if all(isinstance(x, list) for x in listed) else [listed])
    )


def read_labelme(rows: Sequence[Fields], photos: PhotoFinder) -> Iterator[FileEntry]:
    """Each label, with the bounds of its rectangles and polygons."""
    for row in rows:
        photo = photos.by_path(row.text("imagePath"), row.origin)
        # The shapes of a group are the parts of one object.
        objects: dict[tuple[str, str], list[list[float]]] = collections.defaultdict(list)
        for shape in row.rows("shapes"):
            if shape.values.get("shape_type") not in (None, "rectangle", "polygon"):
                raise shape.wrong("shape_type", "a rectangle or a polygon")
            group = shape.identifier("group_id") if "group_id" in shape else shape.origin
            objects[shape.text("label"), group] += shape.points("points")
        yield from merged(
            FileEntry(photo, label, (boxes.around(points),), row)
            for (label, _), points in objects.items()
        )
