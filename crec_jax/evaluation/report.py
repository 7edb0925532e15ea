"""The full evaluation of answered splits: its tables, `predictions.jsonl` and `report.html`."""

import dataclasses
import json
import logging
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from matplotlib.axes import Axes
from sklearn.metrics import roc_curve

from crec_jax import drawing
from crec_jax.evaluation import summary
from crec_jax.evaluation.baselines import baselines
from crec_jax.evaluation.metrics import Answered, Decisions, Scores, edited_word, true_rows
from crec_jax.reporting.page import chart_uri, new_chart, photo_uri, render_page
from input_pipeline.files import write_atomically

logger = logging.getLogger(__name__)

Chart = tuple[str, str, str]  # A title, a caption and the picture's URI.

_EXAMPLES = 4
_SIDE = 400
_BINS = 10
_MODEL = "#0072B2"
# The three confidence baselines are points on one curve.
_OTHERS = {
    "confidence_0.5": ("Box confidence", "#E69F00", "--"),
    "text_only": ("Text only", "#009E73", "-."),
    "shuffled_photos": ("Shuffled photos", "#CC79A7", ":"),
}


def publish(
    name: str,
    about: str,
    splits: Mapping[str, Answered],
    warnings: Mapping[str, Sequence[str]],
    output: epath.Path | None,
) -> None:
    """Prints each split's tables, and writes the three files. `about` describes the model."""
    results: dict[str, Scores] = {}
    others = {key: baselines(split) for key, split in splits.items()}
    for key, split in splits.items():
        results[key] = split.scores(others[key]) | {"warnings": warnings[key]}
        for table in summary.tables(key, results[key], intervals=False):
            print(table.text(), end="\n\n", flush=True)
        for warning in warnings[key]:
            logger.warning("Warning for %s: %s", key, warning)
    if not output:
        logger.info("Give --output DIR for results.json, predictions.jsonl and report.html.")
        return
    summary.write_results(results, output)
    lines = (line for key, split in splits.items() for line in _prediction_lines(key, split))
    write_atomically(output / "predictions.jsonl", "".join(lines))
    parts = [
        {
            "name": key,
            "warnings": results[key]["warnings"],
            "tables": summary.tables(key, results[key]),
            "charts": list(_charts(split, others[key])),
            "gallery": list(_gallery(split)),
        }
        for key, split in splits.items()
    ]
    title = f"Evaluation of {name}"
    page = render_page("evaluation/report.html", title=title, about=about, splits=parts)
    write_atomically(output / "report.html", page)
    logger.info("Wrote results.json, predictions.jsonl and report.html in %s.", output)


def _prediction_lines(name: str, split: Answered) -> Iterator[str]:
    assert split.decisions.iou is not None
    for index, (row, result) in enumerate(zip(split.records, split.results, strict=True)):
        line = {
            "split": name,
            "photo": row.photo.key,
            **dataclasses.asdict(result),
            "confidence": float(split.confidence[index]),
            "is_counterfactual": row.is_counterfactual,
            "true_box": row.box,
            "iou": float(split.decisions.iou[index]) if row.box else None,
            "edited_word": edited_word(row),
            "attribute_type": row.attribute_type and row.attribute_type.name.lower(),
        }
        yield json.dumps(line) + "\n"


def _gallery(split: Answered) -> Iterator[tuple[str, int, list[dict[str, Any]]]]:
    """Each outcome's title, number of rows, and examples, drawn at random to be typical of it."""
    is_true, is_found = true_rows(split.records), split.decisions.is_found
    is_boxed, _ = split.decisions.papers_shares(is_true)["acc_box"]
    outcomes = {
        "Right: found and boxed": is_true & is_found & is_boxed,
        "Right: counterfactual rejected": ~is_true & ~is_found,
        "Wrong: found, with a wrong box": is_true & is_found & ~is_boxed,
        "Wrong: true query rejected": is_true & ~is_found,
        "Wrong: counterfactual accepted": ~is_true & is_found,
    }
    rng = np.random.default_rng(0)
    for title, is_in in outcomes.items():
        if is_in.any():
            rows = rng.permutation(np.flatnonzero(is_in))
            one_each = {split.records[row].photo: row for row in rows}
            picked = list(one_each.values())[:_EXAMPLES]
            yield title, len(rows), [_example(split, row) for row in picked]


def _example(split: Answered, row: int) -> dict[str, Any]:
    record, result, iou = split.records[row], split.results[row], split.decisions.iou
    assert iou is not None
    targets = [record.box] if record.box else []
    picture = drawing.draw_boxes(record.photo.load(), [result.box], _SIDE, targets)
    return {
        "record": record,
        "result": result,
        "iou": iou[row],
        "photo": posixpath.basename(record.photo.name),  # Reports are passed around.
        "uri": photo_uri(picture),
    }


def _charts(split: Answered, others: Mapping[str, Decisions]) -> Iterator[Chart]:
    """Those that the split's labels allow."""
    is_true, own = true_rows(split.records), split.decisions
    if is_true.any() and not is_true.all():
        yield _roc(own, is_true, others)
        yield _reliability(own.score, is_true)
    if is_true.any() and own.iou is not None:
        yield _overlap(own.iou[is_true])


def _roc(own: Decisions, is_true: np.ndarray, others: Mapping[str, Decisions]) -> Chart:
    axes = _percent_chart("Counterfactuals accepted (%)", "True queries accepted (%)")
    lines = [(own.score, ("This model", _MODEL, "-"))]
    lines += [(others[key].score, look) for key, look in _OTHERS.items() if key in others]
    for score, (label, color, dashes) in lines:
        x, y, _ = roc_curve(is_true, score)
        axes.plot(100 * x, 100 * y, dashes, color=color, label=label)
    is_found = own.is_found
    axes.plot(100 * is_found[~is_true].mean(), 100 * is_found[is_true].mean(), "o", color=_MODEL)
    axes.legend(loc="lower right", fontsize="small")
    return "ROC.", "The dot is the model's own threshold, 0.5.", chart_uri(axes)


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
    return "Calibration.", caption, chart_uri(axes)


def _overlap(iou: np.ndarray) -> Chart:
    axes, thresholds = new_chart("IoU threshold", "True queries boxed (%)"), np.linspace(0, 1, 101)
    axes.plot(thresholds, [100 * np.mean(iou > x) for x in thresholds], color=_MODEL)
    axes.plot(0.5, 100 * np.mean(iou > 0.5), "o", color=_MODEL)
    axes.set(xlim=(0, 1), ylim=(-2, 102))
    return "Box quality.", "The dot is Acc-Box.", chart_uri(axes)


def _percent_chart(x_label: str, y_label: str) -> Axes:
    axes = new_chart(x_label, y_label)
    axes.plot([0, 100], [0, 100], color="#aab2bb", linewidth=1)
    axes.set(xlim=(-2, 102), ylim=(-2, 102))
    return axes
