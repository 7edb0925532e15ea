"""Draws results: boxes with their queries, wrong words, parsed queries and attention maps."""

import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageColor, ImageDraw, ImageFont

from crec_jax.reporting import fonts
from crec_jax.result import Check, Mask, Result, mask_pixels
from input_pipeline.boxes import Box, Size, inside
from input_pipeline.errors import InputError
from input_pipeline.files import write_atomically
from input_pipeline.images import ImageLike, encode, load_image
from input_pipeline.text import split_words

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
# These follow Okabe and Ito's palette for colour-blind readers. Red is kept for rejection.
_COLORS = ("#56B4E9", "#E69F00", "#2FCB9F", "#F0E442", "#CC79A7")
_RED, _INK, _GREY, _PALE = "#C62828", "#1C2128", "#5F6873", "#D8DCE1"
# By default, the photo's longer side is scaled into this range of pixels.
_MIN_SIDE, _MAX_SIDE = 480, 1600
# A query with more boxes than this gets a number on its best box alone. More would hide the crowd.
_MAX_NUMBERED_BOXES = 10
# A number may cover this share of a box's area without being moved away.
_HARMLESS_COVER = 0.07
# Text without spaces, such as Chinese, is wrapped in pieces of this many characters.
_WRAP_CHARACTERS = 14
# The brightness of the parts of an attention map that have no weight.
_MIN_BRIGHTNESS = 0.2
_MASK_OPACITY = 0.45  # The object stays recognisable beneath its mask.


class _Span(NamedTuple):
    """A piece of text in one colour. Red text is also struck out."""

    text: str
    ink: str


def draw_results(
    image: ImageLike,
    results: Sequence[Result],
    side: int | None = None,
    targets: Sequence[Box] = (),
    trees: Sequence[Check] | None = None,
) -> Image.Image:
    """Draws the numbered boxes of each query that was found, above a list of all the queries.

    The list gives each box's own score. Where a query has several boxes, their numbers do too.

    Args:
        image: The photo, in any form that `Predictor.predict` takes.
        results: The answers for that photo.
        side: The photo's longer side in the picture. By default it is from 480 to 1600 pixels.
        targets: Ground-truth boxes, which are drawn dashed.
        trees: The `Explanation.tree` of each result, to be drawn under its query if that was
            understood.

    Returns:
        An RGB picture.

    Raises:
        InputError: The photo can't be read, or there isn't one tree for each result.
    """
    if trees is not None and len(trees) != len(results):
        raise InputError(f"There are {len(trees)} trees; expected {len(results)}, one a result.")
    parts = [draw_matches(load_image(image), results, side, targets)]
    side = max(parts[0].size)
    font = _font(side)
    width = max(parts[0].width, side * 2 // 3)  # A narrow photo must leave room for the words.
    ordinals = np.cumsum([result.found for result in results], dtype=int) - 1
    for index, (result, ordinal) in enumerate(zip(results, ordinals, strict=True)):
        parts.append(_caption(result, ordinal, width, font))
        if trees is not None and result.status != "not_understood":
            parts.append(_stacked(list(_tree_rows(trees[index], 0, width, font)), width, margin=0))
    return _stacked(parts, width, margin=round(font.size / 2))


def draw_matches(
    photo: Image.Image,
    results: Sequence[Result],
    side: int | None = None,
    targets: Sequence[Box] = (),
) -> Image.Image:
    """Draws the upper part of `draw_results`: the photo and its boxes, without the queries.

    Args:
        photo: An upright RGB photo.
        results: The answers for it. Those that were found are numbered from 1.
        side: The picture's longer side. By default it is from 480 to 1600 pixels.
        targets: Ground-truth boxes, which are drawn dashed.

    Returns:
        An RGB picture.
    """
    side = side or int(np.clip(max(photo.size), _MIN_SIDE, _MAX_SIDE))
    groups = [result.boxes for result in results if result.found]
    masks = [result.masks for result in results if result.found]
    picture, boxes, ordinals = _outlined(photo, groups, side, targets, masks)
    scores = [score for result in results if result.found for score in result.scores]
    numbered = [
        index
        for index, ordinal in enumerate(ordinals)
        if len(groups[ordinal]) <= _MAX_NUMBERED_BOXES
        or index == 0
        or ordinals[index - 1] != ordinal
    ]
    pen, font = ImageDraw.Draw(picture), _font(side)
    badges = np.zeros((0, 4), int)
    for index in numbered:
        ordinal, text, face = ordinals[index], str(ordinals[index] + 1), font
        if len(groups[ordinal]) > 1:
            text, face = f"{text}: {percent(scores[index])}", _smaller(font)
        badge = _badge_place(boxes[index], _badge_size(text, face), boxes, badges, picture.size)
        badges = np.vstack([badges, badge])
        _badge(pen, badge[:2].tolist(), text, color(ordinal), _INK, face)
    return picture


def draw_boxes(
    photo: Image.Image, boxes: Sequence[Box | None], side: int, targets: Sequence[Box] = ()
) -> Image.Image:
    """Draws boxes in one colour, without numbers.

    Args:
        photo: An upright RGB photo.
        boxes: The boxes to draw solid. Any None among them is skipped.
        side: The picture's longer side.
        targets: Ground-truth boxes, which are drawn dashed.

    Returns:
        An RGB picture.
    """
    return _outlined(photo, [[box for box in boxes if box]], side, targets)[0]


def color(ordinal: int) -> str:
    """The colour of a query's boxes, given its index among the queries that were found."""
    return _COLORS[ordinal % len(_COLORS)]


def percent(score: float) -> str:
    """Formats a box's score. It is never rounded up to certainty."""
    return f"{min(score, 0.99):.0%}"


def query_spans(result: Result) -> list[tuple[str, bool]]:
    """Splits a query for display, and finds the word to strike out.

    No word is struck out if the query wasn't understood, or if `mismatch` is only a guess.

    Args:
        result: The answer to the query.

    Returns:
        The query's words and separators as typed, each with whether to strike it out.
    """
    is_attributed = result.status == "not_found" and result.mismatch_is_trained
    wrong = set(split_words(result.mismatch or "") if is_attributed else ())
    for typed, corrected in result.corrections.items():
        if wrong.intersection(split_words(corrected)):
            wrong.update(split_words(typed))
    pieces = re.split(r"([\s,;:/<>()?!.-]+)", " ".join(result.query.split()))
    return [(piece, not wrong.isdisjoint(split_words(piece))) for piece in pieces if piece]


def remarks(result: Result) -> list[str]:
    """Lists what a reader must know about how a query was read.

    Args:
        result: The answer to the query.

    Returns:
        Short sentences about corrected words, unchecked words, and a model that can't reject.
    """
    sentences = [f'Read "{typed}" as "{word}".' for typed, word in result.corrections.items()]
    if result.unchecked:
        sentences.append(f"Not checked: {', '.join(result.unchecked)}.")
    if not result.can_reject:
        sentences.append("This model can't reject a query.")
    return sentences


def draw_attention(
    image: ImageLike,
    regions: Float[np.ndarray, "N 4"],
    weights: Float[np.ndarray, " N"],
    side: int = _MIN_SIDE,
) -> Image.Image:
    """Draws the photo dimmed, except where the regions with the most weight lie.

    Args:
        image: The photo, in any form that `Predictor.predict` takes.
        regions: Boxes in pixels of the upright photo, such as `Explanation.regions`.
        weights: The weight of each region, such as `Explanation.attention`.
        side: The picture's longer side.

    Returns:
        An RGB picture.

    Raises:
        InputError: The photo can't be read.
    """
    photo = load_image(image)
    picture = _scaled(photo, side)
    corners = np.rint(regions * np.tile(np.divide(picture.size, photo.size), 2)).astype(int)
    heat = np.zeros((picture.height, picture.width, 1))
    for (x1, y1, x2, y2), weight in zip(corners, weights, strict=True):
        heat[y1:y2, x1:x2] += weight
    light = _MIN_BRIGHTNESS + (1 - _MIN_BRIGHTNESS) * heat / max(heat.max(), 1e-12)
    return Image.fromarray(np.rint(np.asarray(picture) * light).astype(np.uint8))


def contact_sheet(pictures: Sequence[Image.Image], title: str, columns: int = 4) -> Image.Image:
    """Arranges pictures in a grid under a title.

    Args:
        pictures: At least one picture.
        title: One line of text.
        columns: The number of pictures in a row.

    Returns:
        An RGB picture.
    """
    gap, font = 12, _font(_MIN_SIDE)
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
    """Finds the image format that a file name asks for.

    Args:
        path: The name of a picture to write.

    Returns:
        Pillow's name for the format.

    Raises:
        InputError: The name's suffix is not that of a PNG, a JPEG or a WebP.
    """
    suffix = pathlib.PurePath(path).suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(f"Can't write a picture to {path}; end its name in {', '.join(_FORMATS)}.")
    return _FORMATS[suffix]


def save_picture(picture: Image.Image, path: str | os.PathLike[str]) -> None:
    """Writes a picture in the format of the path's suffix.

    Args:
        picture: The picture to write.
        path: A local path or a gs:// path.

    Raises:
        InputError: The suffix is not that of a PNG, a JPEG or a WebP.
    """
    write_atomically(path, encode(picture, picture_format(path), quality=90))


def _outlined(
    photo: Image.Image,
    groups: Sequence[Sequence[Box]],
    side: int,
    targets: Sequence[Box],
    masks: Sequence[Sequence[Mask]] = (),
) -> tuple[Image.Image, np.ndarray, list[int]]:
    """Scales the photo, and draws each group of boxes and masks in its own colour.

    Returns the picture, all the boxes in its pixels, and the index of each box's group.
    """
    picture = _scaled(photo, side)
    for ordinal, group in enumerate(masks):
        for mask in group:
            opacity = Image.fromarray(mask_pixels(mask) * np.uint8(255 * _MASK_OPACITY))
            picture.paste(color(ordinal), mask=opacity.resize(picture.size))
    pixels = np.array(picture)
    size, stroke = pixels.shape[1::-1], max(2, side // 100)
    scale = np.tile(np.divide(size, photo.size), 2)
    boxes = np.reshape([box for group in groups for box in group], (-1, 4)) * scale
    boxes = boxes.clip(0, np.tile(size, 2) - 1).astype(int)
    boxes[:, 2:] = np.maximum(boxes[:, :2], boxes[:, 2:]) + 1
    ordinals = [ordinal for ordinal, group in enumerate(groups) for _ in group]
    outlines = [_outline(box, stroke) for box in boxes]
    sharers, painted = np.zeros((2, *pixels.shape[:2]), np.int32)
    for outline in outlines:
        sharers[outline] += 1
    # Queries often share an object, so outlines that coincide are drawn in alternating stripes.
    for ordinal, (rows, columns) in zip(ordinals, outlines, strict=True):
        mine = (rows + columns) // (3 * stroke) % sharers[rows, columns] == painted[rows, columns]
        pixels[rows[mine], columns[mine]] = ImageColor.getrgb(color(ordinal))
        painted[rows, columns] += 1
    picture = Image.fromarray(pixels)
    for target in targets:
        _dashed(ImageDraw.Draw(picture), scale * target, max(1, stroke // 2))
    return picture, boxes, ordinals


def _outline(box: np.ndarray, stroke: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the pixels in a box's outline, which is thinner for a small box."""
    x1, y1, x2, y2 = box
    stroke = np.clip(min(x2 - x1, y2 - y1) // 10, 2, stroke)
    rim = np.ones((y2 - y1, x2 - x1), bool)
    rim[stroke:-stroke, stroke:-stroke] = False
    rows, columns = np.nonzero(rim)
    return rows + y1, columns + x1


def _badge_place(
    box: np.ndarray, sides: Size, boxes: np.ndarray, badges: np.ndarray, size: Size
) -> np.ndarray:
    """Finds a place for a badge along a box's outline, clear of other badges and small boxes."""
    (x1, y1, x2, y2), (width, height) = box, sides
    along = range(x1, max(x1, x2 - width) + 1, height)
    spots = [(x, y) for y in (y1, y1 - height, y2) for x in along]
    spots += [(x, y) for x in (x1 - width, x2) for y in (*range(y1, y2, height), y1 - height, y2)]
    corners = np.clip(spots, 0, np.maximum(np.subtract(size, sides), 0))
    options = np.hstack([corners, corners + sides])
    covered = inside(boxes, options[:, None])
    cost = np.where(covered > _HARMLESS_COVER, covered, 0).sum(-1)
    cost += len(boxes) * inside(options[:, None], badges).sum(-1)
    return options[cost.argmin()]


def _caption(result: Result, ordinal: int, width: int, font: ImageFont.FreeTypeFont) -> Image.Image:
    """Draws a badge, the query, its status and any remarks."""
    if result.found:
        badge = str(ordinal + 1), color(ordinal), _INK
        low, high = percent(min(result.scores)), percent(max(result.scores))
        scores = high if low == high else f"{low} to {high}"
        status = f"{len(result.boxes)} boxes, {scores}" if len(result.boxes) > 1 else f"box {high}"
    elif result.status == "not_understood":
        badge, status = ("?", _GREY, "white"), "not understood"
    else:
        badge, status = (
            ("\N{MULTIPLICATION X}", _RED, "white"),
            f"not found, match {result.probability:.0%}",
        )
    query = [_Span(piece, _RED if is_wrong else _INK) for piece, is_wrong in query_spans(result)]
    spans = [*_in_reading_order(query, font), _Span(f"  {status}", _GREY)]
    lines = [_paragraph(spans, _text_indent(font), width, font)]
    if sentences := remarks(result):
        spans = _words(" ".join(sentences), _GREY)
        lines.append(_paragraph(spans, _text_indent(font), width, _smaller(font)))
    caption = _stacked(lines, width, margin=0)
    _badge(ImageDraw.Draw(caption), (font.getlength(" "), 0), *badge, font)
    return caption


def _tree_rows(
    check: Check, depth: int, width: int, font: ImageFont.FreeTypeFont
) -> Iterator[Image.Image]:
    """Draws a row for a check and for each check below it, with a bar for its probability."""
    small = _smaller(font)
    step, left = round(small.size), _text_indent(font)
    # The row's text ends where the bar and the percentage begin.
    bar_left, bar_width = width - 7 * step, 3 * step
    depth = min(depth, max(0, (bar_left - left) // (2 * step)))  # Half of the room is for text.
    spans = [_Span(f"{check.kind}  ", _GREY), *_in_reading_order(_words(check.text, _INK), small)]
    text = _paragraph(spans, left + depth * step, bar_left - step // 2, small)
    row = _stacked([text], width, margin=0)
    pen, middle = ImageDraw.Draw(row), _badge_side(small) // 2
    for level in range(depth):
        x = left + level * step + step // 4
        pen.line((x, 0, x, row.height), _PALE, max(1, step // 8))
    top, bottom = middle - step // 4, middle + step // 4
    pen.rectangle((bar_left, top, bar_left + bar_width - 1, bottom), _PALE)
    if filled := round(bar_width * check.probability):
        pen.rectangle((bar_left, top, bar_left + filled - 1, bottom), _GREY)
    pen.text((width - step // 2, middle), f"{check.probability:.0%}", _INK, small, "rm")
    yield row
    for child in check.children:
        yield from _tree_rows(child, depth + 1, width, font)


def _words(text: str, ink: str) -> list[_Span]:
    return [_Span(piece, ink) for piece in re.split("( )", " ".join(text.split()))]


def _in_reading_order(spans: list[_Span], font: ImageFont.FreeTypeFont) -> list[_Span]:
    """Reverses the words of a phrase that is drawn in a right-to-left script."""
    drawn = "".join(fonts.legible(span.text, round(font.size))[0] for span in spans if span.text)
    return spans[::-1] if fonts.runs_leftward(drawn.lstrip()[:1]) else spans


def _paragraph(
    spans: Sequence[_Span], indent: int, width: int, font: ImageFont.FreeTypeFont
) -> Image.Image:
    """Draws text between `indent` and `width`, wrapped onto as many lines as it needs."""
    height = _badge_side(font)
    x, y, layout = float(indent), 0, []
    for span in spans:
        whole, face = fonts.legible(span.text, round(font.size))
        step = len(whole) if face.getlength(whole) < width - indent else _WRAP_CHARACTERS
        for start in range(0, len(whole), step or 1):
            text = whole[start : start + step]
            if x > indent and x + face.getlength(text) > width:
                x, y, text = indent, y + height, text.lstrip()
            layout.append((x, y + height // 2, text, span.ink, face))
            x += face.getlength(text)

    picture = Image.new("RGB", (max(1, width), y + height), "white")
    pen = ImageDraw.Draw(picture)
    for x, y, text, ink, face in layout:
        pen.text((x, y), text, ink, face, "lm")
        if ink == _RED:
            pen.line((x, y + 1, x + face.getlength(text), y + 1), ink, max(1, height // 16))
    return picture


def _stacked(parts: Sequence[Image.Image], width: int, margin: int) -> Image.Image:
    picture = Image.new("RGB", (width, sum(part.height + margin for part in parts)), "white")
    top = 0
    for part in parts:
        picture.paste(part, (0, top))
        top += part.height + margin
    return picture


def _badge(
    pen: ImageDraw.ImageDraw,
    corner: Sequence[float],
    text: str,
    fill: str,
    ink: str,
    font: ImageFont.FreeTypeFont,
) -> None:
    (x, y), (width, height) = corner, _badge_size(text, font)
    pen.rectangle((x, y, x + width - 1, y + height - 1), fill)
    pen.text((x + width / 2, y + height / 2), text, ink, font, "mm")


def _dashed(pen: ImageDraw.ImageDraw, box: np.ndarray, stroke: int) -> None:
    """Outlines a box in alternating white and black dashes, which show on any photo."""
    corners = box[[[0, 1], [2, 1], [2, 3], [0, 3]]]
    for start, end in zip(corners, np.roll(corners, -1, 0), strict=True):
        points = np.linspace(start, end, 2 + int(np.abs(end - start).max() / (5 * stroke)))
        for index in range(len(points) - 1):
            dash = points[index : index + 2].ravel().tolist()
            pen.line(dash, "black" if index % 2 else "white", stroke)


def _scaled(photo: Image.Image, side: int) -> Image.Image:
    width, height = (max(1, round(length * side / max(photo.size))) for length in photo.size)
    return photo.resize((width, height), Image.Resampling.BICUBIC)


def _badge_side(font: ImageFont.FreeTypeFont) -> int:
    return round(1.4 * font.size)


def _badge_size(text: str, font: ImageFont.FreeTypeFont) -> tuple[int, int]:
    return max(_badge_side(font), round(font.getlength(f"{text} "))), _badge_side(font)


def _text_indent(font: ImageFont.FreeTypeFont) -> int:
    return round(_badge_side(font) + 3 * font.getlength(" "))


def _smaller(font: ImageFont.FreeTypeFont) -> ImageFont.FreeTypeFont:
    return fonts.default(round(0.8 * font.size))


def _font(side: int) -> ImageFont.FreeTypeFont:
    return fonts.default(max(13, side // 30))
