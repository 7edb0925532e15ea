"""A split's figures as tables, for the terminal and the report alike, and as a file."""

import json
from collections.abc import Mapping

from etils import epath

from crec_jax.evaluation.metrics import Scores
from crec_jax.reporting.bootstrap import Estimate
from crec_jax.reporting.table import Table
from input_pipeline.files import write_atomically

METRICS = {
    "acc_box": "Acc-Box",
    "acc_cls": "Acc-Cls",
    "acc_cf": "Acc-Cf",
    "auroc": "AUROC",
    "pair_accuracy": "Pair accuracy",
    "pair_ranking": "Pair ranking",
    "no_target_accuracy": "No-target accuracy",
    "target_accuracy": "Target accuracy",
    "word_accuracy": "Right word named",
}
_COMPARED = ("acc_box", "acc_cls", "acc_cf", "auroc", "pair_accuracy", "word_accuracy")


def write_results(results: Mapping[str, Scores], output: epath.Path) -> None:
    """Writes `results.json`."""
    write_atomically(output / "results.json", json.dumps(results, indent=2) + "\n")


def label(key: str) -> str:
    """The name of a baseline or an attribute type, for people."""
    return key.replace("_", " ").capitalize()


def tables(split: str, scores: Scores, intervals: bool = True) -> list[Table]:
    """The headline table, then those that `scores` has figures for.

    Without `intervals`, only the first shows them, and the others fit a terminal.
    """
    made = [_headline(split, scores)]
    if by_type := scores.get("by_attribute"):
        note = "Both rows of a pair count under the type of its edited word."
        made.append(_compare("By type of edited word", by_type, intervals)._replace(note=note))
    if others := scores.get("baselines"):
        note = (
            "A confidence baseline rejects a query when the box head's score is below the paper's "
            "threshold. Text only never sees a photo, and is cross-validated by photo. Shuffled "
            "photos is this model, with each query asked of another photo."
        )
        methods = {"this_model": scores, **others}
        made.append(_compare("Baselines", methods, intervals)._replace(note=note))
    return made


def _headline(split: str, scores: Scores) -> Table:
    columns = {"Score (95% interval)": scores}
    note = "In percent, but for AUROC. The intervals come from resampling the photos."
    if scores["edited_word_given"]:
        columns["Told the edited word"] = scores["edited_word_given"]
        note += (
            " The first score is what a user gets. The second follows the paper's protocol, in "
            "which the model is told which word to check."
        )
    header, rows = [""], {name: [METRICS[name]] for name in METRICS if scores[name] is not None}
    for heading, column in columns.items():
        header += [heading, "n"]
        for name, row in rows.items():
            row += [_cell(column, name), f"{column['counts'][name]:,}"]
    title = f"{split}: {scores['count']:,} rows on {scores['photos']:,} photos"
    return Table(title, header, list(rows.values()), note)


def _compare(title: str, lines: Mapping[str, Scores], intervals: bool) -> Table:
    names = [name for name in _COMPARED if any(line[name] is not None for line in lines.values())]
    rows = [
        [label(key), f"{line['count']:,}", *(_cell(line, name, intervals) for name in names)]
        for key, line in lines.items()
    ]
    return Table(title, ["", "Rows", *(METRICS[name] for name in names)], rows)


def _cell(scores: Scores, name: str, interval: bool = True) -> str:
    bounds = scores["intervals"][name] if interval else None
    return Estimate(scores[name], bounds, scores["counts"][name]).text(3 if name == "auroc" else 1)
