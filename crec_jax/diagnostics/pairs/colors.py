"""An object's colour, measured from its pixels: COCO doesn't annotate it."""

import numpy as np
from PIL import Image, ImageFilter

from crec_jax.diagnostics import edited
from input_pipeline.boxes import Box

_SIDE = 48  # The object is looked at in this many pixels a side.
_MIN_PIXELS = 100


def measure(
    image: Image.Image, box: Box, polygons: tuple[edited.Polygon, ...]
) -> tuple[str, float] | None:
    """The commonest colour and its share of the mask, or of the box's middle without one."""
    left, top, right, bottom = box
    if polygons:
        mask = edited.draw_mask(polygons, image.size).crop(box).resize((_SIDE, _SIDE))
        inside = np.asarray(mask.filter(ImageFilter.MinFilter(3))) > 200
    else:
        x, y = (right - left) / 5, (bottom - top) / 5
        box, inside = (left + x, top + y, right - x, bottom - y), np.ones((_SIDE, _SIDE), bool)
    if inside.sum() < _MIN_PIXELS:
        return None
    patch = image.crop(box).resize((_SIDE, _SIDE), Image.Resampling.NEAREST).convert("HSV")
    hue, saturation, value = np.asarray(patch)[inside].T / 255
    shares = {name: fits.mean() for name, fits in _names(hue * 360, saturation, value).items()}
    name = max(shares, key=shares.__getitem__)
    return name, float(shares[name])


def has_color(image: Image.Image) -> bool:
    """False for a black-and-white or sepia photo, where a red bus would measure grey."""
    red, green, blue = np.asarray(image.resize((_SIDE, _SIDE)), np.float32).reshape(-1, 3).T
    light = np.stack([red + green + blue, np.ones_like(red)], -1)
    tints = np.stack([red - green, green - blue], -1)
    # A toned photo's tint follows from its lightness, and is never vivid.
    is_toned = (tints - light @ np.linalg.lstsq(light, tints)[0]).std() <= 3
    return bool(not is_toned or np.abs(tints).max() > 100)


def _names(hue: np.ndarray, saturation: np.ndarray, value: np.ndarray) -> dict[str, np.ndarray]:
    """Which pixels plainly have each colour. Gaps are left where people would disagree.

    Grey is left out altogether: in a photo it is mostly white in the shade.
    """
    is_vivid = (saturation > 0.4) & (value > 0.25)
    is_warm = (hue > 14) & (hue < 38)
    return {
        "black": (value < 0.12) | ((value < 0.24) & (saturation < 0.4)),
        "white": (value > 0.66) & (saturation < 0.16),
        "red": is_vivid & (saturation > 0.55) & (value > 0.35) & ((hue < 10) | (hue > 342)),
        "orange": is_warm & (saturation > 0.7) & (value > 0.78),
        "brown": is_warm & (saturation > 0.35) & (value > 0.15) & (value < 0.45),
        "yellow": is_vivid & (hue > 44) & (hue < 66) & (value > 0.6),
        "green": is_vivid & (hue > 75) & (hue < 165),
        "blue": is_vivid & (hue > 190) & (hue < 245) & (value > 0.35),
        "purple": is_vivid & (hue > 262) & (hue < 300),
    }
