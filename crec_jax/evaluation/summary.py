"""Presents a split's metrics as tables, warnings and files."""

import dataclasses
import json
import logging
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from crec_jax.evaluation.metrics import FIGURES, NO_BOX, SIZES, Answered, Scores, edited_word
from crec_jax.reporting.bootstrap import Estimate
from crec_jax.reporting.table import Table
from crec_jax.result import Result
from input_pipeline.files import write_atomically

logger = logging.getLogger(__name__)

_COMPARED = ("acc_box", "acc_cls", "acc_cf", "auroc", "pair_accuracy", "word_accuracy")
_BY_SIZE = ("acc_box", "acc_box_75", "acc_box_90", "target_accuracy", "candidate_recall")
# The metrics that are compared before and after fine-tuning.
_TUNED = (
    "acc_box", "target_accuracy", "all_boxes_accuracy", "multi_target_accuracy", "box_recall",
    "box_precision",
)  # fmt: skip
_TUNED_WITH_NEGATIVES = ("no_target_accuracy", "acc_cf", "auroc")
# The thresholds of the warnings, in percent.
_IMBALANCED = 100 * 2 / 3  # Above this share of the rows, one label dominates Acc-Cls.
_LOW_RECALL = 90  # Below this proposal recall, the proposals are a notable limit on Acc-Box.
_NEAR = 5  # A baseline within this many points of the model is about as good.
_METHODS = {
    "confidence": "A confidence baseline rejects a query when the box head's score is below the "
    "paper's threshold.",
    "text_only": "Text only never sees a photo, and is cross-validated by photo.",
    "shuffled_photos": "Shuffled photos is this model, with each query asked of another photo.",
}
_COIN = 50.0  # The expected Acc-Cls of the random baseline. Its score on few rows is mostly luck.
# What it means when a baseline is about as good as the model, and when it is clearly better.
_MEANINGS = {
    "random": ("The model does about as well as a coin.", "The model does worse than a coin."),
    "confidence": (
        "A threshold on the box's confidence classifies about as well as the model.",
        "A threshold on the box's confidence classifies better than the model.",
    ),
    "text_only": (
        "The words alone, without any photo, do about as well as the model.",
        "The words alone, without any photo, do better than the model.",
    ),
    "shuffled_photos": (
        "The model does about as well on the wrong photo.",
        "The model does better on the wrong photo.",
    ),
}


def write_results(
    results: Mapping[str, Scores], splits: Mapping[str, Answered], output: epath.Path
) -> None:
    """Writes `predictions.jsonl` and `results.json`.

    Args:
        results: The metrics of each split.
        splits: The answers that they were computed from.
        output: The folder to write in.
    """
    lines = (line for name, split in splits.items() for line in _prediction_lines(name, split))
    write_atomically(output / "predictions.jsonl", "".join(lines))
    write_atomically(output / "results.json", json.dumps(results, indent=2) + "\n")


def show(split: str, scores: Scores, shown: Iterable[Table]) -> None:
    """Prints tables, and logs the split's warnings below them.

    Args:
        split: The split's name.
        scores: The split's metrics, with their "warnings".
        shown: The tables to print.
    """
    for table in shown:
        print(table.text(), end="\n\n", flush=True)
    for warning in scores["warnings"]:
        logger.warning("Warning for %s: %s", split, warning)


def warnings(scores: Scores) -> Iterator[str]:
    """Looks for reasons not to take a split's metrics at face value.

    Args:
        scores: The split's entry in `results.json`, with or without baselines.

    Yields:
        Each warning, in whole sentences.
    """
    yield from unfinished_warning(scores.get("run"))
    if (recall := scores["candidate_recall"]) is not None and recall < _LOW_RECALL:
        yield (
            f"The model's proposals cover only {recall:.1f}% of the "
            f"{scores['counts']['candidate_recall']:,} true boxes. It can't give the others, "
            "however long it is trained."
        )
    true = 100 * scores["counts"]["target_accuracy"] / scores["count"]
    kind, answer = ("true", "found") if true >= 50 else ("counterfactual", "not found")
    if (most := max(true, 100 - true)) == 100:
        yield f'Every row is {kind}, so always answering "{answer}" gives an Acc-Cls of 100.'
    elif most > _IMBALANCED:
        balanced = (scores["target_accuracy"] + scores["no_target_accuracy"]) / 2
        yield (
            f"The labels are imbalanced: {most:.0f}% of the rows are {kind}, so always answering "
            f'"{answer}" gives an Acc-Cls of {most:.1f}. With both labels weighing the same, '
            f"this model's is {balanced:.1f}."
        )
    if most < 100:
        yield from _unbeaten_baselines(scores, "acc_cls", _MEANINGS)
    yield from _unbeaten_baselines(scores, "acc_box", ["shuffled_photos"])


def unfinished_warning(run: Mapping[str, Any] | None) -> Iterator[str]:
    """Yields a warning if the entry "run" of a split says that training hasn't ended."""
    if run and "unfinished" in run:
        yield (
            "Training is unfinished: the run has saved {steps:,} of its {total_steps:,} steps. "
            "These are not the scores of its final weights."
        ).format(**run["unfinished"])


def label(key: str) -> str:
    """Turns the key of a baseline or an attribute type into a heading."""
    return key.replace("_", " ").capitalize()


def decimals(name: str) -> int:
    """Gives the number of decimals that a metric is shown with."""
    return 3 if name.endswith("auroc") else 1


def tables(split: str, scores: Scores, intervals: bool = True) -> list[Table]:
    """Lays out a split's metrics.

    Args:
        split: The split's name.
        scores: The split's entry in `results.json`.
        intervals: Whether the tables of subsets and baselines show intervals. Without them,
            they are narrow enough for a terminal.

    Returns:
        The table before and after fine-tuning, that of all metrics, and those by attribute type,
        by object size and of the baselines, where `scores` has them.
    """
    made = [_before_and_after(split, scores)] if "before" in scores else []
    made.append(_headline(split, scores))
    if by_type := scores.get("by_attribute"):
        note = "Both rows of a pair count under the type of its edited word."
        made.append(_compare("By type of edited word", by_type, intervals)._replace(note=note))
    if by_size := scores.get("by_size"):
        note = (
            f"This table covers the true queries. A small object covers under "
            f"{SIZES['medium']:.0%} of its photo, and a large one {SIZES['large']:.0%} or more."
        )
        made.append(_compare("By object size", by_size, intervals, _BY_SIZE)._replace(note=note))
    if others := scores.get("baselines"):
        note = " ".join(x for kind, x in _METHODS.items() if any(kind in key for key in others))
        methods = {"this_model": scores, **others}
        made.append(_compare("Baselines", methods, intervals)._replace(note=note))
    return made


def _headline(split: str, scores: Scores) -> Table:
    columns = {"Score (95% interval)": scores}
    note = "All metrics but AUROC are in percent. The intervals come from resampling the photos."
    if scores["edited_word_given"]:
        columns["Edited word given"] = scores["edited_word_given"]
        note += (
            " The first score is what a user gets. The second follows the paper's protocol, in "
            "which the model is given the edited word by an oracle."
        )
    header, rows = [""], {name: [FIGURES[name]] for name in FIGURES if scores[name] is not None}
    for heading, column in columns.items():
        header += [heading, "n"]
        for name, row in rows.items():
            row += [_cell(column, name), f"{column['counts'][name]:,}"]
    return Table(_title(split, scores), header, list(rows.values()), note)


def _before_and_after(split: str, scores: Scores) -> Table:
    before, change = scores["before"], scores["change"]
    has_negatives = bool(scores["counts"]["no_target_accuracy"])
    rows = [
        [
            FIGURES[name],
            *(Estimate(x[name], None, 0).text(decimals(name)) for x in (before, scores)),
            Estimate(change[name], change["intervals"][name], 0).text(decimals(name), "+"),
            f"{scores['counts'][name]:,}",
        ]
        for name in (*_TUNED, *(_TUNED_WITH_NEGATIVES if has_negatives else ()))
        if scores[name] is not None
    ]
    header = ["", "Before", "After", "Change (95% interval)", "n"]
    note = '"Before" is the model that the run started from, on the same rows.'
    return Table(f"{_title(split, scores)}, before and after fine-tuning", header, rows, note)


def _title(split: str, scores: Scores) -> str:
    return f"{split}: {scores['count']:,} rows on {scores['photos']:,} photos"


def _compare(
    title: str, lines: Mapping[str, Scores], intervals: bool, wanted: Sequence[str] = _COMPARED
) -> Table:
    names = [name for name in wanted if any(line[name] is not None for line in lines.values())]
    rows = [
        [label(key), f"{line['count']:,}", *(_cell(line, name, intervals) for name in names)]
        for key, line in lines.items()
    ]
    return Table(title, ["", "Rows", *(FIGURES[name] for name in names)], rows)


def _cell(scores: Scores, name: str, interval: bool = True) -> str:
    bounds = scores["intervals"][name] if interval else None
    return Estimate(scores[name], bounds, scores["counts"][name]).text(decimals(name))


def _unbeaten_baselines(scores: Scores, name: str, kinds: Iterable[str]) -> Iterator[str]:
    """Warns of the best baseline of each kind, unless the model is clearly better at a metric."""
    if (own := scores[name]) is None:
        return
    interval, baselines = scores["intervals"][name], scores.get("baselines", {})
    for kind in kinds:
        if not (found := [(x[name], key) for key, x in baselines.items() if key.startswith(kind)]):
            continue
        value, key = (_COIN, kind) if kind == "random" else max(found)
        if_equal, if_better = _MEANINGS[kind]
        if abs(value - own) <= _NEAR:
            meaning = if_equal
        elif not interval or interval[0] <= value <= interval[1]:
            meaning = "There are too few photos to tell which of the two is better."
        elif value > own:
            meaning = if_better
        else:
            continue
        metric = f"expected {FIGURES[name]}" if kind == "random" else FIGURES[name]
        yield (
            f'The baseline "{label(key)}" has an {metric} of {value:.1f}, against '
            f"this model's {own:.1f}. {meaning}"
        )


def _prediction_lines(name: str, split: Answered) -> Iterator[str]:
    iou, confidence, oracle = split.iou, split.confidence, split.oracle_logit
    assert iou is not None
    for index, (row, result) in enumerate(zip(split.records, split.results, strict=True)):
        answer = dict.fromkeys(field.name for field in dataclasses.fields(Result))
        if result:  # Another model's answer may lack a probability and a box.
            answer = dataclasses.asdict(result)
            answer["probability"] = None if math.isnan(result.probability) else result.probability
            answer["best_box"] = None if result.best_box == NO_BOX else result.best_box
        line = {
            "split": name,
            "photo": row.photo.key,
            **answer,
            "query": " ".join(row.query),
            "typed_query": row.text,
            "confidence": None if confidence is None else float(confidence[index]),
            "is_counterfactual": row.is_counterfactual,
            "true_box": row.box,
            "true_boxes": row.boxes,
            "iou": float(iou[index]) if row.box else None,
            "edited_word": edited_word(row),
            # JSON has no infinity, which is the logit of a query that wasn't understood.
            "edited_word_logit": None
            if oracle is None
            else min(float(oracle[index]), sys.float_info.max),
            "wrong_words": row.wrong_words,
            "attribute_type": row.attribute_type and row.attribute_type.name.lower(),
            "counterpart": " ".join(row.counterparts[0]) if row.counterparts else None,
            "image_size": split.sizes.get(row.photo),
            "image_hash": split.hashes.get(row.photo),
        }
        yield json.dumps(line) + "\n"
