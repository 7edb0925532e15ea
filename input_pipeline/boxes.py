"""Box geometry. Inside the project, every box is x1, y1, x2, y2 in pixels.

Readers convert from other conventions.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from input_pipeline.errors import InputError

Box = tuple[float, float, float, float]
Size = tuple[int, int]  # Width, height.

# How far a box may pass its photo's edge, in pixels, and still count as rounding.
ROUNDING = 2.0
# Corners are read to this precision, so that a box is the same in whichever convention it came.
DECIMALS = 6
# A box with no coordinate above this is taken to be in fractions of the photo. Fractions can pass 1
# through rounding, or when a centre is read as a corner.
FRACTION_LIMIT = 2.0


def from_xywh(values: Sequence[float]) -> Box:
    """Converts COCO's left, top, width and height to corners."""
    x, y, width, height = values
    return from_corners((x, y, x + width, y + height))


def from_corners(values: Sequence[float]) -> Box:
    """Returns x1, y1, x2 and y2 as a box of floats, rounded to `DECIMALS` places."""
    x1, y1, x2, y2 = (round(float(value), DECIMALS) for value in values)
    return (x1, y1, x2, y2)


def to_xywh(box: Box) -> Box:
    """Converts corners to COCO's left, top, width and height."""
    return (box[0], box[1], box[2] - box[0], box[3] - box[1])


def around(points: Sequence[Sequence[float]]) -> Box:
    """Returns the smallest box that holds the given x, y points."""
    xs, ys = zip(*points, strict=True)
    return from_corners((min(xs), min(ys), max(xs), max(ys)))


def rotated_bounds(box: Box, degrees: float, pivot: tuple[float, float]) -> Box:
    """Returns the upright box that encloses a rotated one.

    Args:
        box: The box before its rotation.
        degrees: The clockwise angle, as seen in the photo.
        pivot: The x and y of the point that the box turns about.
    """
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = pivot
    offsets = [(across - x, down - y) for across in box[::2] for down in box[1::2]]
    return around([(x + dx * cos - dy * sin, y + dx * sin + dy * cos) for dx, dy in offsets])


def clamped(box: Box, size: Size) -> Box:
    """Moves the corners that lie outside a photo of this size onto its edge."""
    return from_corners([min(max(x, 0), side) for x, side in zip(box, size * 2, strict=True)])


def scaled(box: Box, across: float, down: float) -> Box:
    """Returns the box with its x multiplied by `across` and its y by `down`."""
    return from_corners((box[0] * across, box[1] * down, box[2] * across, box[3] * down))


def check_box(box: Box, origin: str) -> Box:
    """Checks that a box from a file can be in pixels.

    Args:
        box: The box as it was read.
        origin: Its file and row, for messages.

    Returns:
        The same box.

    Raises:
        InputError: The box has no area, or it looks like fractions of the photo.
    """
    if any(box) and max(map(abs, box)) <= FRACTION_LIMIT:
        raise InputError(
            f"{origin}: the box has the corners {list(box)}; expected pixels, not fractions of the "
            "photo. Convert them or, for a table of annotations, give --columns units=fractions."
        )
    return check_area(box, origin)


def area(box: Box) -> float:
    """Returns the box's area in square pixels."""
    return (box[2] - box[0]) * (box[3] - box[1])


def check_area(box: Box, origin: str) -> Box:
    """Checks that a box is finite and has an area.

    Args:
        box: The box to check.
        origin: Its file and row, for messages.

    Returns:
        The same box.

    Raises:
        InputError: A corner is not finite, or the width or height is not positive.
    """
    if not all(map(math.isfinite, box)) or box[2] <= box[0] or box[3] <= box[1]:
        raise InputError(
            f"{origin}: the box with corners {list(box)} has no area; "
            "its width and height must be positive numbers."
            + ("" if any(box) else " Leave the box empty when nothing fits.")
        )
    return box


def clip_to_photo(box: Box, size: Size, origin: str) -> Box:
    """Clips a box that passes the edge of its photo only by rounding.

    Args:
        box: The box in pixels.
        size: The photo's width and height.
        origin: The box's file and row, for messages.

    Returns:
        The box, wholly inside the photo.

    Raises:
        InputError: The box passes the edge by more than `ROUNDING` pixels, or has no area.
    """
    width, height = size
    if min(box[0], box[1], width - box[2], height - box[3]) < -ROUNDING:
        raise InputError(
            f"{origin}: the box with corners {[round(v, 2) for v in box]} lies outside its "
            f"{width} x {height} photo. Check the box's convention and units, and that the photo "
            "wasn't resized."
        )
    clipped = (max(box[0], 0.0), max(box[1], 0.0), min(box[2], width), min(box[3], height))
    return check_area(clipped, origin)


def inside(first: ArrayLike, second: ArrayLike) -> Float[np.ndarray, "..."]:
    """Computes the share of one box's area that lies within another.

    Args:
        first: The boxes whose area is measured, with corners on the last axis.
        second: The boxes that may contain them. The leading axes are broadcast.

    Returns:
        The intersection divided by the area of `first`.
    """
    overlap, own, _ = _areas(np.asarray(first, np.float64), np.asarray(second, np.float64))
    return overlap / np.maximum(own, 1e-9)


def iou(first: ArrayLike, second: ArrayLike) -> Float[np.ndarray, "..."]:
    """Computes the intersection over union of boxes.

    Args:
        first: Boxes with their corners on the last axis.
        second: Other boxes. The leading axes are broadcast.

    Returns:
        The IoU of each pair.
    """
    overlap, a, b = _areas(np.asarray(first, np.float64), np.asarray(second, np.float64))
    return overlap / np.maximum(a + b - overlap, 1e-9)


def _areas(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    """Returns the areas of the intersection and of each box."""
    # Each axis is taken alone, since NumPy is several times slower along a last axis of two.
    width, height = (
        np.maximum(np.minimum(a[..., i + 2], b[..., i + 2]) - np.maximum(a[..., i], b[..., i]), 0)
        for i in (0, 1)
    )
    return [width * height, *((x[..., 2] - x[..., 0]) * (x[..., 3] - x[..., 1]) for x in (a, b))]


@dataclasses.dataclass(frozen=True)
class Frame:
    """The letterbox transform between a photo and a model's input canvas."""

    photo_size: Size
    region: Box  # The photo's extent in canvas coordinates.
    mirrored: bool = False

    def to_canvas(self, boxes: ArrayLike) -> Float[np.ndarray, "... 4"]:
        """Maps boxes from the photo's pixels to canvas coordinates."""
        unit = self._mirror(np.asarray(boxes, np.float64) / np.tile(self.photo_size, 2))
        return unit * self._extent + np.tile(self.region[:2], 2)

    def to_photo(self, boxes: ArrayLike) -> Float[np.ndarray, "... 4"]:
        """Maps boxes from canvas coordinates to the photo's pixels, and clips them to the photo."""
        unit = (np.asarray(boxes, np.float64) - np.tile(self.region[:2], 2)) / self._extent
        return self._mirror(unit).clip(0, 1) * np.tile(self.photo_size, 2)

    @property
    def _extent(self) -> np.ndarray:
        return np.tile(to_xywh(self.region)[2:], 2)

    def _mirror(self, unit: np.ndarray) -> np.ndarray:
        if not self.mirrored:
            return unit
        return np.stack([1 - unit[..., 2], unit[..., 1], 1 - unit[..., 0], unit[..., 3]], -1)
