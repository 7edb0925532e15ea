"""Grad-CAM and integrated gradients, for any model that gives gradients as NumPy arrays.

Every probe has two scores: that of the factor's part of the output, then that of the rest.
N counts places in the photo, such as visual tokens or cells.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

TOLERANCE = 0.05
MAX_POINTS = 41

# From each layer's values to the two scores, and their 2 x N x C gradients for each layer.
Evaluate = Callable[[list[np.ndarray]], tuple[np.ndarray, Sequence[np.ndarray]]]


class Features(NamedTuple):
    """What a model has made of the photo, at one layer."""

    values: Float[np.ndarray, "N C"]
    baseline: Float[np.ndarray, "N C"]  # The same without the photo's content.
    regions: Float[np.ndarray, "N 4"]  # Each place's box, in the photo's pixels.


class Probe(NamedTuple):
    """One output as a function of the photo's features."""

    layers: Sequence[Features]
    evaluate: Evaluate
    # Integrated gradients prefer this one: bfloat16's rounding can exceed 5% of a small change.
    evaluate_in_float32: Evaluate | None = None

    @property
    def regions(self) -> Float[np.ndarray, "N 4"]:
        """The places of all layers."""
        return np.concatenate([layer.regions for layer in self.layers])


class Integral(NamedTuple):
    """Integrated gradients, with the check of their completeness."""

    weights: Float[np.ndarray, "2 N"]  # Signed.
    change: Float[np.ndarray, "2"]  # In the scores, from the baseline to the photo.
    points: int

    @property
    def error(self) -> Float[np.ndarray, "2"]:
        """How far the weights' sum is from the change, as a share of it."""
        return np.abs(self.weights.sum(-1) - self.change) / np.maximum(np.abs(self.change), 1e-9)


def grid_regions(box: Sequence[float], rows: int, columns: int) -> Float[np.ndarray, "N 4"]:
    """The cells of a box, row by row."""
    x, y = np.meshgrid(np.linspace(*box[::2], columns + 1), np.linspace(*box[1::2], rows + 1))  # type: ignore[call-overload]
    return np.stack([x[:-1, :-1], y[:-1, :-1], x[1:, 1:], y[1:, 1:]], -1).reshape(-1, 4)


def grad_cam(probe: Probe) -> Float[np.ndarray, "2 N"]:
    """Selvaraju et al. 2017: each channel weighs as its mean gradient. The ReLU is left out."""
    values = [layer.values for layer in probe.layers]
    gradients = probe.evaluate(values)[1]
    maps = [np.mean(gradient, 1) @ x.T for gradient, x in zip(gradients, values, strict=True)]
    return np.concatenate(maps, -1)


def integrated_gradients(
    probe: Probe, tolerance: float = TOLERANCE, max_points: int = MAX_POINTS
) -> Integral:
    """Sundararajan et al. 2017, by Simpson's rule on panels that are halved where needed.

    A panel's exact integral is the change in the scores across it, so its error is known. A
    language model changes its mind within a short stretch, which even spacing would mostly miss.
    """
    steps = [layer.values - layer.baseline for layer in probe.layers]

    @functools.cache
    def at(alpha: float) -> tuple[np.ndarray, np.ndarray]:
        point = [x.baseline + alpha * step for x, step in zip(probe.layers, steps, strict=True)]
        # Otherwise a TPU would round float32 operands to bfloat16, and a recent GPU to TF32.
        with jax.default_matmul_precision("highest"):
            scores, gradients = (probe.evaluate_in_float32 or probe.evaluate)(point)
        slopes = [np.einsum("snc,nc->sn", *both) for both in zip(gradients, steps, strict=True)]
        return np.asarray(scores, np.float64), np.concatenate(slopes, -1, dtype=np.float64)

    def integrate(low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
        weights = (at(low)[1] + 4 * at((low + high) / 2)[1] + at(high)[1]) * (high - low) / 6
        return weights, at(high)[0] - at(low)[0]

    edges = [0.0, 0.5, 1.0]
    while True:
        weights, changes = map(np.array, zip(*map(integrate, edges, edges[1:]), strict=True))
        integral = Integral(weights.sum(0), changes.sum(0), 2 * len(edges) - 1)
        is_off = integral.error > tolerance
        if not is_off.any() or integral.points + 2 > max_points:
            return integral
        errors = np.abs(weights.sum(-1) - changes) / np.maximum(np.abs(integral.change), 1e-9)
        worst = int(errors[:, is_off].sum(-1).argmax())
        edges.insert(worst + 1, (edges[worst] + edges[worst + 1]) / 2)
