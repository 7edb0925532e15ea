"""Pictures of results: boxes with their queries, rejected words, and attention maps."""

import functools
import io
import os
import pathlib
from collections.abc import Sequence

import matplotlib
import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont

from crec_jax.inference.result import Result
from input_pipeline.boxes import Box
from input_pipeline.errors import InputError
from input_pipeline.files import write_atomically
from input_pipeline.images import ImageLike, load_image
from input_pipeline.text import split_words

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
# Okabe and Ito's colours, which stay apart for colour-blind readers. Red is kept for rejection.
_COLORS = ("#56B4E9", "#E69F00", "#2FCB9F", "#F0E442", "#CC79A7")
_RED, _INK, _GREY = "#C62828", "#1C2128", "#5F6873"
_SMALLEST, _LARGEST = 480, 1600


def draw_results(
    image: ImageLike,
    results: Sequence[Result],
    side: int | None = None,
    targets: Sequence[Box] = (),
) -> Image.Image:
    """The photo with a numbered box for each match, above a list of the queries.

    `side` is the photo's longer side in the picture. `targets` are true boxes, drawn dashed.
    """
    photo = load_image(image)
    side = side or int(np.clip(max(photo.size), _SMALLEST, _LARGEST))
    boxes = [result.box for result in results if result.box]
    boxed = draw_boxes(photo, boxes, side, targets, numbered=True)
    font = _font(side)
    # A narrow photo must still leave room for the words.
    width = max(boxed.width, side * 2 // 3)
    places = np.cumsum([result.found for result in results], dtype=int) - 1
    legend = [_caption(x, place, width, font) for x, place in zip(results, places, strict=True)]
    return _stacked([boxed, *legend], width, margin=round(font.size / 2))


def draw_boxes(
    photo: Image.Image,
    boxes: Sequence[Box | None],
    side: int,
    targets: Sequence[Box] = (),
    numbered: bool = False,
) -> Image.Image:
    """An RGB photo, scaled to a longer side of `side`, with solid `boxes` and dashed `targets`."""
    picture = _scaled(photo, side)
    scale = np.tile(np.divide(picture.size, photo.size), 2)
    pen, font, stroke = ImageDraw.Draw(picture), _font(side), max(2, side // 100)
    badges: list[tuple[float, float]] = []
    for place, box in enumerate(filter(None, boxes)):
        x1, y1, x2, y2 = box * scale
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), None, _color(place), stroke)
        size = _badge_side(font)
        while any(abs(x1 - x) < size and abs(y1 - y) < size for x, y in badges):
            x1 += size  # Queries often share an object.
        badges.append((x1, y1))
    for target in targets:
        _dashed(pen, scale * target, max(1, stroke // 2))
    for place, corner in enumerate(badges if numbered else ()):
        _badge(pen, corner, str(place + 1), _color(place), _INK, font)
    return picture


def draw_attention(
    image: ImageLike,
    regions: Float[np.ndarray, "N 4"],
    weights: Float[np.ndarray, " N"],
    side: int = _SMALLEST,
) -> Image.Image:
    """The photo, dimmed except where the regions with the most weight lie."""
    photo = load_image(image)
    picture = _scaled(photo, side)
    corners = np.rint(regions * np.tile(np.divide(picture.size, photo.size), 2)).astype(int)
    heat = np.zeros((picture.height, picture.width, 1))
    for (x1, y1, x2, y2), weight in zip(corners, weights, strict=True):
        heat[y1:y2, x1:x2] += weight
    light = 0.2 + 0.8 * heat / max(heat.max(), 1e-12)
    return Image.fromarray(np.rint(np.asarray(picture) * light).astype(np.uint8))


def contact_sheet(pictures: Sequence[Image.Image], title: str, columns: int = 4) -> Image.Image:
    """Pictures in rows, under a line of text."""
    gap, font = 12, _font(_SMALLEST)
    cell = max(picture.width for picture in pictures) + gap
    rows = [pictures[start : start + columns] for start in range(0, len(pictures), columns)]
    tops = np.cumsum([3 * gap, *(max(picture.height for picture in row) + gap for row in rows)])
    width = gap + max(cell * len(rows[0]), round(font.getlength(title)) + gap)
    sheet = Image.new("RGB", (width, tops[-1]), "white")
    ImageDraw.Draw(sheet).text((gap, 1.5 * gap), title, _INK, font, "lm")
    for row, top in zip(rows, tops, strict=False):
        for column, picture in enumerate(row):
            sheet.paste(picture, (gap + column * cell, top))
    return sheet


def picture_format(path: str | os.PathLike[str]) -> str:
    """Pillow's name for the format that a file name asks for."""
    suffix = pathlib.PurePath(path).suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(f"Can't write a picture to {path}; end its name in {', '.join(_FORMATS)}.")
    return _FORMATS[suffix]


def save_picture(picture: Image.Image, path: str | os.PathLike[str]) -> None:
    """Writes to a local or gs:// path, in the format of its suffix."""
    file = io.BytesIO()
    picture.save(file, picture_format(path), quality=90)
    write_atomically(path, file.getvalue())


def _caption(result: Result, place: int, width: int, font: ImageFont.FreeTypeFont) -> Image.Image:
    """A query's words as the model read them, wrapped to the width."""
    pieces = [
        (word, _RED if word == result.mismatch else _INK) for word in split_words(result.query)
    ]
    verdict = f"{result.probability:.0%}"
    pieces.append((f" {verdict}" if result.found else f" not found ({verdict})", _GREY))
    size, space = _badge_side(font), font.getlength(" ")
    x = indent = size + 3 * space
    y, layout = 0, []
    for text, color in pieces:
        if x > indent and x + font.getlength(text) > width:
            x, y, text = indent, y + size, text.lstrip()
        layout.append((x, y + size // 2, text, color))
        x += font.getlength(text) + space

    caption = Image.new("RGB", (width, y + size), "white")
    pen = ImageDraw.Draw(caption)
    if result.found:
        _badge(pen, (space, 0), str(place + 1), _color(place), _INK, font)
    else:
        _badge(pen, (space, 0), "\N{MULTIPLICATION X}", _RED, "white", font)
    for x, y, text, color in layout:
        pen.text((x, y), text, color, font, "lm")
        if color == _RED:
            pen.line((x, y + 1, x + font.getlength(text), y + 1), color, max(1, size // 16))
    return caption


def _stacked(parts: Sequence[Image.Image], width: int, margin: int) -> Image.Image:
    picture = Image.new("RGB", (width, sum(part.height + margin for part in parts)), "white")
    top = 0
    for part in parts:
        picture.paste(part, (0, top))
        top += part.height + margin
    return picture


def _badge(
    pen: ImageDraw.ImageDraw,
    corner: tuple[float, float],
    text: str,
    fill: str,
    ink: str,
    font: ImageFont.FreeTypeFont,
) -> None:
    (x, y), size = corner, _badge_side(font)
    pen.rectangle((x, y, x + size - 1, y + size - 1), fill)
    pen.text((x + size / 2, y + size / 2), text, ink, font, "mm")


def _dashed(pen: ImageDraw.ImageDraw, box: np.ndarray, stroke: int) -> None:
    """White dashes on black, to show on any photo."""
    corners = box[[[0, 1], [2, 1], [2, 3], [0, 3]]]
    for start, end in zip(corners, np.roll(corners, -1, 0), strict=True):
        points = np.linspace(start, end, 2 + int(np.abs(end - start).max() / (5 * stroke)))
        for index in range(len(points) - 1):
            dash = points[index : index + 2].ravel().tolist()
            pen.line(dash, "black" if index % 2 else "white", stroke)


def _scaled(photo: Image.Image, side: int) -> Image.Image:
    width, height = (max(1, round(length * side / max(photo.size))) for length in photo.size)
    return photo.resize((width, height), Image.Resampling.BICUBIC)


def _color(place: int) -> str:
    return _COLORS[place % len(_COLORS)]


def _badge_side(font: ImageFont.FreeTypeFont) -> int:
    return round(1.4 * font.size)


@functools.cache
def _font(side: int) -> ImageFont.FreeTypeFont:
    """matplotlib's font, since Pillow's own has Latin letters alone."""
    path = pathlib.Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return ImageFont.truetype(path, max(13, side // 30))
