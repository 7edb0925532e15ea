"""The report's charts."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import roc_curve

from crec_jax.evaluation.answered import Answered
from crec_jax.evaluation.scores import Decisions
from crec_jax.reporting.page import chart_uri, new_chart

_BINS = 10
_MODEL = "#0072B2"
# The three confidence baselines are points on one curve.
_OTHERS = {
    "confidence_0.5": ("Box confidence", "#E69F00", "--"),
    "text_only": ("Text only", "#009E73", "-."),
    "shuffled_photos": ("Shuffled photos", "#CC79A7", ":"),
}


class Chart(NamedTuple):
    """A picture for the page."""

    title: str
    caption: str
    uri: str


def charts(split: Answered, baselines: Mapping[str, Decisions]) -> Iterator[Chart]:
    """Those that the split's labels allow."""
    is_true = ~split.outcomes.is_counterfactual
    if is_true.any() and not is_true.all():
        yield _roc(split, is_true, baselines)
        yield _reliability(split.probability, is_true)
    if is_true.any():
        yield _overlap(split.iou[is_true])


def _roc(split: Answered, is_true: np.ndarray, baselines: Mapping[str, Decisions]) -> Chart:
    axes = _percent_chart("Counterfactuals accepted (%)", "True queries accepted (%)")
    lines = [(split.probability, ("This model", _MODEL, "-"))]
    lines += [(baselines[key].score, look) for key, look in _OTHERS.items() if key in baselines]
    for score, (label, color, dashes) in lines:
        x, y, _ = roc_curve(is_true, score)
        axes.plot(100 * x, 100 * y, dashes, color=color, label=label)
    is_found = split.outcomes.is_found
    axes.plot(100 * is_found[~is_true].mean(), 100 * is_found[is_true].mean(), "o", color=_MODEL)
    axes.legend(loc="lower right", fontsize="small")
    return Chart("ROC.", "The dot is the model's own threshold, 0.5.", chart_uri(axes))


def _reliability(probability: np.ndarray, is_true: np.ndarray) -> Chart:
    """The labels weigh the same, as they did when the model was calibrated."""
    weights = np.where(is_true, 0.5 / is_true.sum(), 0.5 / (~is_true).sum())
    bins = np.minimum((probability * _BINS).astype(int), _BINS - 1)
    mass, said, seen = (np.bincount(bins, weights * x) for x in (1, probability, is_true))
    said, seen, mass = (x[mass > 0] for x in (said, seen, mass))
    axes = _percent_chart("Probability given (%)", "True queries (%)")
    axes.plot(100 * said / mass, 100 * seen / mass, color=_MODEL)
    axes.scatter(100 * said / mass, 100 * seen / mass, 10 + 400 * mass, _MODEL, clip_on=False)
    caption = (
        f"On average the probability is off by {100 * np.abs(said - seen).sum():.1f} points. "
        "A dot's area grows with its rows; both labels weigh the same."
    )
    return Chart("Calibration.", caption, chart_uri(axes))


def _overlap(iou: np.ndarray) -> Chart:
    axes, thresholds = new_chart("IoU threshold", "True queries boxed (%)"), np.linspace(0, 1, 101)
    axes.plot(thresholds, [100 * np.mean(iou > x) for x in thresholds], color=_MODEL)
    axes.plot(0.5, 100 * np.mean(iou > 0.5), "o", color=_MODEL)
    axes.set(xlim=(0, 1), ylim=(-2, 102))
    return Chart("Box quality.", "The dot is Acc-Box.", chart_uri(axes))


def _percent_chart(x_label: str, y_label: str) -> Axes:
    axes = new_chart(x_label, y_label)
    axes.plot([0, 100], [0, 100], color="#aab2bb", linewidth=1)
    axes.set(xlim=(-2, 102), ylim=(-2, 102))
    return axes
