"""What the column names of a user's table mean."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence

from input_pipeline import boxes
from input_pipeline.errors import InputError, some_of

Convention = Callable[[Sequence[float]], boxes.Box]

# Names are compared in lower case and without separators: "Image Path" is "imagepath".
_IMAGE = (
    "image", "imagepath", "imagefile", "imagename", "img", "photo", "path", "file", "filename",
    "filepath",
)  # fmt: skip
_QUERY = ("query", "expression", "referringexpression", "sentence", "phrase", "text", "caption")
_SPLIT = ("split", "subset", "set", "partition")


def _from_centre(values: Sequence[float]) -> boxes.Box:
    x, y, width, height = values
    return boxes.from_xywh((x - width / 2, y - height / 2, width, height))


_SIZES = (("width", "height"), ("w", "h"))
_TOP_LEFTS = (("x", "y"), ("left", "top"), ("xmin", "ymin"), ("x1", "y1"))
_CENTRES = (("cx", "cy"), ("xcenter", "ycenter"), ("centerx", "centery"))
# Corners come first: next to them, "width" and "height" are usually the photo's.
_CONVENTIONS: dict[tuple[str, ...], Convention] = {
    ("x1", "y1", "x2", "y2"): boxes.from_corners,
    ("x0", "y0", "x1", "y1"): boxes.from_corners,
    ("xmin", "ymin", "xmax", "ymax"): boxes.from_corners,
    ("left", "top", "right", "bottom"): boxes.from_corners,
    ("xyxy",): boxes.from_corners,
    ("xywh",): boxes.from_xywh,
    ("cxcywh",): _from_centre,
    **{point + size: boxes.from_xywh for point in _TOP_LEFTS for size in _SIZES},
    **{point + size: _from_centre for point in _CENTRES for size in _SIZES},
}
_FAR_CORNER = frozenset({"x2", "y2", "xmax", "ymax", "right", "bottom"})


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns that are read, by their names in the file."""

    image: str
    query: str
    split: str | None
    box: tuple[str, ...]  # Four columns, or one that holds four numbers.
    to_box: Convention


def is_header(cells: Iterable[str]) -> bool:
    """Whether a row names an image column and a query column."""
    names = set(map(plain, cells))
    return not names.isdisjoint(_IMAGE) and not names.isdisjoint(_QUERY)


def has_box(names: Iterable[str]) -> bool:
    """Whether the names give a box in a known convention."""
    return _find_box({plain(name): name for name in names}) is not None


def find(names: Sequence[str], origin: str) -> Columns:
    """Picks the columns, or says which one is missing or ambiguous."""
    written = {plain(name): name for name in names}
    found = f"found {some_of(map(repr, names), 12) or 'none'}"
    image, query, split = (_pick(kind, written, origin) for kind in (_IMAGE, _QUERY, _SPLIT))
    if image is None or query is None:
        raise InputError(f"{origin}: expected columns named image and query; {found}.")
    if (box := _find_box(written)) is None:
        raise InputError(
            f"{origin}: the column names must say how boxes are given: x1, y1, x2, y2 (corners), "
            "or left, top, width, height, or cx, cy, width, height, or one column named box_xyxy, "
            f"box_xywh or box_cxcywh; {found}."
        )
    for name in filter(None, (image, query, split, *box[0])):
        if sum(plain(other) == plain(name) for other in names) > 1:
            raise InputError(f"{origin}: there are two columns named {name!r}; keep one.")
    return Columns(image, query, split, *box)


def plain(name: str) -> str:
    """A name without case, separators or a unit such as "(px)"."""
    return re.sub(r"\((px|pixels)\)|[\W_]", "", name.casefold())


def _pick(kind: Sequence[str], written: dict[str, str], origin: str) -> str | None:
    candidates = [written[name] for name in kind if name in written]
    if len(candidates) > 1 and kind[0] not in written:
        raise InputError(
            f"{origin}: any of the columns {some_of(map(repr, candidates))} could be the "
            f"{kind[0]}; name the right one {kind[0]!r}."
        )
    return candidates[0] if candidates else None


def _find_box(written: dict[str, str]) -> tuple[tuple[str, ...], Convention] | None:
    for prefix in ("boxes", "bboxes", "box", "bbox", ""):
        has_far_corner = any(prefix + name in written for name in _FAR_CORNER)
        for names, convention in _CONVENTIONS.items():
            if has_far_corner and convention is not boxes.from_corners:
                break  # A misspelt corner must not turn the photo's size into the box's.
            if all(prefix + name in written for name in names):
                return tuple(written[prefix + name] for name in names), convention
    return None
