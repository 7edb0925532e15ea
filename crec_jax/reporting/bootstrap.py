"""95% intervals from resampling photos. Rows on one photo err together, so they move as one."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

RESAMPLES = 1000

Resampled = Float[np.ndarray, " 1+RESAMPLES"]  # A figure on the sample, then on each resample.
Statistic = Callable[[Float[np.ndarray, " R"]], float]


class Estimate(NamedTuple):
    """A figure with its 95% interval, and the number of rows that it is taken over."""

    value: float | None  # None without the rows that it needs.
    interval: tuple[float, float] | None  # None also when they all lie on one photo.
    rows: int

    def text(self, decimals: int = 1, sign: str = "") -> str:
        """As in "81.2 (78.0, 84.1)". A `sign` of "+" suits a difference."""
        if self.value is None:
            return "-"
        bounds = ", ".join(f"{bound:{sign}.{decimals}f}" for bound in self.interval or ())
        return f"{self.value:{sign}.{decimals}f}" + (f" ({bounds})" if bounds else "")


class Bootstrap:
    """A seeded percentile bootstrap. Every figure sees the same resamples."""

    def __init__(self, photos: Sequence[Hashable]) -> None:
        """`photos` has each row's photo, or anything else that names its group."""
        numbers = {photo: number for number, photo in enumerate(dict.fromkeys(photos))}
        self._photo = np.array([numbers[photo] for photo in photos], np.intp)
        count, rng = len(numbers), np.random.default_rng(0)
        draws = rng.multinomial(count, np.ones(count) / count, RESAMPLES) if count else ()
        # How often each photo is drawn. The first line is the sample itself.
        self._draws = np.vstack([np.ones(count), *draws])

    def mean(self, values: ArrayLike, where: ArrayLike = True) -> Estimate:
        """The mean of one value a row, over the rows that `where` picks."""
        return self.summary(self.means(values, where), where)

    def means(self, values: ArrayLike, counts: ArrayLike = True) -> Resampled:
        """The mean in each resample. `counts` picks the rows, or says how often each counts."""
        picked = self._picked(counts)
        weights = np.broadcast_to(np.asarray(counts, np.float64), picked.shape)[picked]
        total, count = (
            self._draws @ np.bincount(self._photo[picked], x, self._draws.shape[1])
            for x in (weights * np.asarray(values)[picked], weights)
        )
        return total / np.where(count > 0, count, np.nan)

    def aurocs(self, scores: ArrayLike, labels: ArrayLike, where: ArrayLike = True) -> Resampled:
        """The chance that a row with a true label scores above one without; a tie counts half."""
        picked = self._picked(where)
        levels, level = np.unique(np.asarray(scores)[picked], return_inverse=True)
        # Not scikit-learn's, which would sort again for each resample.
        bins = 2 * level + np.asarray(labels, bool)[picked]
        if len(np.unique(bins % 2)) < 2:
            return np.full(len(self._draws), np.nan)

        def area(weights: np.ndarray) -> float:
            low, high = np.bincount(bins, weights, 2 * len(levels)).reshape(-1, 2).T
            pairs = low.sum() * high.sum()
            return (high * (low.cumsum() - low / 2)).sum() / pairs if pairs else np.nan

        return self._resample(area, where)

    def estimate(self, statistic: Statistic, where: ArrayLike = True) -> Estimate:
        """Any statistic of the picked rows, given how often each is drawn. NaN means undefined."""
        return self.summary(self._resample(statistic, where), where)

    def summary(self, figures: Resampled, counts: ArrayLike = True) -> Estimate:
        """A figure's interval. For a paired one, give the difference of two methods' figures."""
        picked = self._picked(counts)
        rows = int(np.broadcast_to(counts, picked.shape).sum())
        if np.isnan(figures[0]):
            return Estimate(None, None, rows)
        if len(np.unique(self._photo[picked])) < 2:
            return Estimate(float(figures[0]), None, rows)
        low, high = np.nanpercentile(figures[1:], [2.5, 97.5]).tolist()
        return Estimate(float(figures[0]), (low, high), rows)

    def _resample(self, statistic: Statistic, where: ArrayLike) -> Resampled:
        photos = self._photo[self._picked(where)]
        return np.array([statistic(draw[photos]) for draw in self._draws])

    def _picked(self, where: ArrayLike) -> np.ndarray:
        return np.broadcast_to(np.asarray(where, bool), self._photo.shape)
