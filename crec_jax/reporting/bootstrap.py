"""Computes 95% intervals by resampling photos.

Errors on the rows of one photo are correlated, so those rows are drawn together.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import special

RESAMPLES = 1000
# The usual rule of thumb for a small sample, on which percentile intervals are too narrow.
_FEW_PHOTOS = 30

Resampled = Float[np.ndarray, " 1+RESAMPLES"]  # A statistic of the sample, then of each resample.
Statistic = Callable[[Float[np.ndarray, " R"]], float]


class Estimate(NamedTuple):
    """A statistic with its 95% interval.

    Attributes:
        value: The statistic, or None if the rows that it needs are absent.
        interval: Its bounds, or None if it has no value or all of its rows are on one photo.
        rows: The number of rows that it is computed from.
    """

    value: float | None
    interval: tuple[float, float] | None
    rows: int

    def text(self, decimals: int = 1, sign: str = "") -> str:
        """Formats the estimate for a table.

        Args:
            decimals: The number of digits after the point.
            sign: "+" shows the sign of positive numbers too, which suits a difference.

        Returns:
            Text such as "81.2 (78.0, 84.1)", or "-" if there is no value.
        """
        if self.value is None:
            return "-"
        bounds = ", ".join(f"{bound:{sign}.{decimals}f}" for bound in self.interval or ())
        return f"{self.value:{sign}.{decimals}f}" + (f" ({bounds})" if bounds else "")


class Bootstrap:
    """A seeded percentile bootstrap, clustered by photo. All statistics share its resamples."""

    def __init__(self, photos: Sequence[Hashable]) -> None:
        """Draws the resamples.

        Args:
            photos: Each row's photo, or any other key of the cluster that the row belongs to.
        """
        numbers = {photo: number for number, photo in enumerate(dict.fromkeys(photos))}
        self._photo = np.array([numbers[photo] for photo in photos], np.intp)
        count, rng = len(numbers), np.random.default_rng(0)
        draws = rng.multinomial(count, np.ones(count) / count, RESAMPLES) if count else ()
        # How often each photo is drawn in each resample. The first line is the sample itself.
        self._draws = np.vstack([np.ones(count), *draws])

    def mean(self, values: ArrayLike, where: ArrayLike = True) -> Estimate:
        """Estimates a mean.

        Args:
            values: One number for each row.
            where: Selects the rows that count.

        Returns:
            The mean with its interval.
        """
        return self.summary(self.means(values, where), where)

    def means(self, values: ArrayLike, counts: ArrayLike = True) -> Resampled:
        """Computes a weighted mean on the sample and on each resample.

        Args:
            values: One number for each row.
            counts: Each row's weight. Booleans select rows.

        Returns:
            The means, which are NaN where no row counts.
        """
        selected = self._selected(counts)
        weights = np.broadcast_to(np.asarray(counts, np.float64), selected.shape)[selected]
        total, count = (
            self._draws @ np.bincount(self._photo[selected], x, self._draws.shape[1])
            for x in (weights * np.asarray(values)[selected], weights)
        )
        return total / np.where(count > 0, count, np.nan)

    def aurocs(self, scores: ArrayLike, labels: ArrayLike, where: ArrayLike = True) -> Resampled:
        """Computes the AUROC on the sample and on each resample. A tie counts half.

        Args:
            scores: Each row's score, which should be higher for a positive row.
            labels: Whether each row is positive.
            where: Selects the rows that count.

        Returns:
            The AUROCs, which are NaN where only one label occurs.
        """
        selected = self._selected(where)
        # The scores are sorted once. scikit-learn's function would sort again for each resample.
        levels, level = np.unique(np.asarray(scores)[selected], return_inverse=True)
        bins = 2 * level + np.asarray(labels, bool)[selected]
        if len(np.unique(bins % 2)) < 2:
            return np.full(len(self._draws), np.nan)

        def area(weights: np.ndarray) -> float:
            negative, positive = np.bincount(bins, weights, 2 * len(levels)).reshape(-1, 2).T
            pairs = negative.sum() * positive.sum()
            ranked_right = (positive * (negative.cumsum() - negative / 2)).sum()
            return ranked_right / pairs if pairs else np.nan

        return self._resample(area, where)

    def estimate(self, statistic: Statistic, where: ArrayLike = True) -> Estimate:
        """Estimates any statistic.

        Args:
            statistic: Maps how often each selected row was drawn to a value, or to NaN.
            where: Selects the rows that count.

        Returns:
            The statistic with its interval.
        """
        return self.summary(self._resample(statistic, where), where)

    def summary(self, figures: Resampled, counts: ArrayLike = True) -> Estimate:
        """Takes the percentile interval of a resampled statistic.

        Args:
            figures: The statistic on the sample and on each resample.
            counts: Each row's weight in it.

        Returns:
            The statistic with its interval.
        """
        rows = int(np.broadcast_to(counts, self._photo.shape).sum())
        if np.isnan(figures[0]):
            return Estimate(None, None, rows)
        if self._count_photos(counts) < 2:
            return Estimate(float(figures[0]), None, rows)
        low, high = np.nanpercentile(figures[1:], [2.5, 97.5]).tolist()
        return Estimate(float(figures[0]), (low, high), rows)

    def share_summary(self, figures: Resampled, counts: ArrayLike, whole: float) -> Estimate:
        """Does what `summary` does, for a share such as an accuracy.

        Resampling understates the uncertainty on few photos, and shows none if every row is right
        or every row is wrong. There the interval is widened to hold Wilson's score interval, with
        each photo as one trial.

        Args:
            figures: The share on the sample and on each resample.
            counts: Each row's weight in it.
            whole: The highest possible value, such as 100 for percent.

        Returns:
            The share with its interval.
        """
        estimate, trials = self.summary(figures, counts), self._count_photos(counts)
        share = figures[0] / whole
        if trials >= _FEW_PHOTOS and 0 < share < 1:
            return estimate
        prior = special.ndtri(0.975) ** 2 / max(trials, 1)
        margin = np.sqrt(prior * share * (1 - share) + prior**2 / 4)
        bounds = (share + prior / 2 + np.array([-margin, margin])) / (1 + prior)
        return _widened(estimate, whole * bounds.clip(0, 1))

    def difference_summary(
        self, figures: Resampled, whole: float, counts: Sequence[ArrayLike] = (True,)
    ) -> Estimate:
        """Does what `summary` does, for the paired difference of two shares.

        On few photos, the interval is widened to hold Student's t interval. If every photo shows
        the same difference, that interval has no width. The margin is then Wilson's upper bound
        on the share of photos that would not show it.

        Args:
            figures: One method's share minus the other's, on the sample and on each resample.
            whole: The highest possible value of a share.
            counts: Each row's weight in each method's share. The share that rests on the fewest
                photos decides how wide the interval is.

        Returns:
            The difference with its interval.
        """
        fewest = min(counts, key=self._count_photos)
        estimate, photos = self.summary(figures, fewest), self._count_photos(fewest)
        if photos >= _FEW_PHOTOS or not estimate.interval:
            return estimate
        error = np.nanstd(figures[1:]) * np.sqrt(photos / (photos - 1))
        margin = special.stdtrit(photos - 1, 0.975) * error
        if np.isclose(error, 0):
            margin = whole / (1 + photos / special.ndtri(0.975) ** 2)
        return _widened(estimate, (figures[0] + np.array([-margin, margin])).clip(-whole, whole))

    def _resample(self, statistic: Statistic, where: ArrayLike) -> Resampled:
        photos = self._photo[self._selected(where)]
        return np.array([statistic(draw[photos]) for draw in self._draws])

    def _selected(self, where: ArrayLike) -> np.ndarray:
        return np.broadcast_to(np.asarray(where, bool), self._photo.shape)

    def _count_photos(self, where: ArrayLike) -> int:
        return len(np.unique(self._photo[self._selected(where)]))


def _widened(estimate: Estimate, bounds: np.ndarray) -> Estimate:
    """Extends an estimate's interval, if it has one, so that it holds these bounds."""
    if not estimate.interval:
        return estimate
    ends = [*estimate.interval, *bounds.tolist()]
    return estimate._replace(interval=(min(ends), max(ends)))
