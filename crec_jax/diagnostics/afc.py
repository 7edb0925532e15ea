"""Attribution factor coherence (TransBind, section 6.2). Maps are SIDE x SIDE over the photo."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from input_pipeline.boxes import Box, Size

SIDE = 32


def paint(weights: ArrayLike, regions: ArrayLike, size: Size) -> Float[np.ndarray, "*B S S"]:
    """Spreads each weight evenly over its region. What lies outside the photo is dropped."""
    rows, columns = _coverage(regions, size)
    areas = np.maximum(rows.sum(-1) * columns.sum(-1), 1e-9)
    return np.einsum("...n,ny,nx->...yx", np.asarray(weights) / areas, rows, columns, optimize=True)


def region_map(region: Sequence[Box], size: Size) -> Float[np.ndarray, "S S"]:
    """The paper's R_f: how much of each cell the boxes cover."""
    return np.einsum("ny,nx->nyx", *_coverage(region, size)).max(0, initial=0)


def similarity(attribution: ArrayLike, region: ArrayLike) -> float:
    """Pearson's correlation, so that chance is 0 for a region of any size. A flat map gives 0."""
    first, second = (np.ravel(x).astype(np.float64) for x in (attribution, region))
    if any(np.ptp(x) <= 1e-9 * np.abs(x).max() for x in (first, second)):
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])


def attribution_factor_coherence(
    maps: Float[np.ndarray, "2 S S"], region: Float[np.ndarray, "S S"], weight: float
) -> float:
    """sim(A_f, R_f) - lambda sim(A_-f, R_f)."""
    return similarity(maps[0], region) - weight * similarity(maps[1], region)


def join_sides(
    maps: Float[np.ndarray, "2 2 S S"], are_right: Sequence[bool], is_mirrored: bool
) -> Float[np.ndarray, "2 2 S S"]:
    """What tells a pair's sides apart the right way round, as it lies over each side's photo.

    One side's map alone has the sign of its answer: an object speaks for "yes", even for the wrong
    colour, and so against "no". In the sum of a "yes" and a "no", that cancels and the edit's own
    evidence is left. A wrong answer counts negatively, so the same answer twice cancels too.
    """
    signed = np.where(are_right, 1, -1)[:, None, None, None] * maps
    return signed + (signed[::-1, ..., ::-1] if is_mirrored else signed[::-1])


def _coverage(regions: ArrayLike, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """How much of each row, then of each column, a region takes."""
    corners = np.reshape(regions, (-1, 4, 1)) / np.tile(size, 2)[:, None] * SIDE
    cells = np.arange(SIDE)
    shares = (np.minimum(corners[:, 2:], cells + 1) - np.maximum(corners[:, :2], cells)).clip(0)
    return shares[:, 1], shares[:, 0]
