"""Sets several evaluations in one table, with paired differences and means over seeds."""

import dataclasses
import functools
import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from crec_jax.evaluation.metrics import FIGURES, NO_BOX, Answered, Scorer, Scores, full_scale
from crec_jax.evaluation.run_notes import differing_settings, workdir_note
from crec_jax.evaluation.summary import unfinished_warning
from crec_jax.reporting.bootstrap import Estimate, Resampled
from crec_jax.result import Result
from input_pipeline.dataset import portable_key
from input_pipeline.errors import InputError, some_of
from input_pipeline.records import Record
from input_pipeline.sources import files
from input_pipeline.sources.fields import Fields
from input_pipeline.sources.photos import FilePhoto
from input_pipeline.text import split_words

logger = logging.getLogger(__name__)

_GIVEN = "edited_word_given"  # The key in results.json of the scores under the paper's protocol.
# The key and the heading of every metric that can be compared.
METRICS = FIGURES | {
    f"{_GIVEN}.{key}": f"{FIGURES[key]}, edited word given"
    for key in ("acc_box", "acc_cls", "acc_cf", "auroc", "pair_accuracy")
}
_MOST_KEYS_IN_A_LABEL = 3
_DEFAULT_METRICS = ("acc_box", "acc_cls", "acc_cf", "auroc")


class Row(NamedTuple):
    """A stored row with its answer."""

    record: Record
    result: Result | None
    oracle_logit: float | None


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """The stored evaluation of one model on one split.

    Attributes:
        name: The model's label in the table.
        count: The number of rows.
        estimates: Each metric with its interval.
        run: What `run_metadata` gave, or None for a file of answers.
        rows: Each row with its result, sorted by query. Empty if they weren't stored.
        photos: The number of photos.
        missing: The number of rows without an answer.
        warnings: The warnings that the evaluation gave.
        settings: The run's value of each config key in which the compared runs differ.
        recipe_name: The label of a mean over this run and its other seeds, if it isn't `name`.
    """

    name: str
    count: int
    estimates: dict[str, Estimate]
    run: dict[str, Any] | None
    rows: list[Row]
    photos: int
    missing: int
    warnings: list[str]
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    recipe_name: str = ""

    @property
    def remark(self) -> str:
        """Says why the figures fall short of the model's, or is empty for a complete evaluation."""
        if self.run and "unfinished" in self.run:
            return "unfinished, {steps:,} of {total_steps:,} steps".format(**self.run["unfinished"])
        return f"no answer for {self.missing:,} of {self.count:,} rows" if self.missing else ""

    @functools.cached_property
    def questions(self) -> list[Any]:
        """Each row's photo, query and true boxes, in a form that is the same on any machine."""
        return [_question(row.record) for row in self.rows]

    @functools.cached_property
    def scorer(self) -> Scorer:
        """The split's scorer. Equal rows get equal resamples, which pairs two evaluations."""
        return Scorer([row.record for row in self.rows])

    @functools.cached_property
    def resampled(self) -> dict[str, tuple[Resampled, np.ndarray]]:
        """Each metric's resamples and row weights, if the stored rows reproduce its value."""
        if not self.rows:
            return {}
        records, results, logits = zip(*self.rows, strict=True)
        oracle_logit = None if None in logits else np.array(logits)
        answered = Answered.of(records, results, oracle_logit=oracle_logit)
        found = self.scorer.resample(answered)
        if answered.edited_word_given:
            given = self.scorer.resample(answered.edited_word_given, self.scorer.has_edited_word)
            found |= {f"{_GIVEN}.{k}": x for k, x in given.items() if f"{_GIVEN}.{k}" in METRICS}
        return {
            name: (figures, counts)
            for name, (figures, counts) in found.items()
            if (value := self.estimates[name].value) is not None and math.isclose(figures[0], value)
        }

    @property
    def sources(self) -> set[str]:
        """The hashes of the code that trained the run. There are none for an earlier release's."""
        return {each["source"] for each in (self.run or {}).get("code", ())}

    def has_rows_of(self, other: "Evaluation") -> bool:
        """Whether both were scored on the same rows. If those weren't kept, it compares counts."""
        if self.rows and other.rows:
            return self.questions == other.questions
        mine, theirs = ((x.count, x.photos, x.estimates["acc_box"].rows) for x in (self, other))
        return mine == theirs

    def is_reseeding_of(self, other: "Evaluation") -> bool:
        """Whether both runs finished, and their configs differ in the seed alone."""
        if self.remark or other.remark or not (self.run and other.run and self.has_rows_of(other)):
            return False
        return self.run["recipe"] == other.run["recipe"] and self.run["seed"] != other.run["seed"]


class TableLine(NamedTuple):
    """A line of the table: a run, a mean over seeds, or the difference between two of those."""

    split: str
    name: str
    kind: str  # "run", "mean" or "difference".
    rows: int
    estimates: dict[str, Estimate]
    spread: dict[str, float]  # A mean's standard deviation over the seeds.
    remark: str = ""  # See `Evaluation.remark`.
    # The `Evaluation.settings` of a mean, or of a run that is part of none.
    settings: dict[str, Any] | None = None


def read_evaluation(folder: str, name: str) -> dict[str, Evaluation]:
    """Reads a stored evaluation.

    Args:
        folder: A workdir, or an `--output` of `evaluate`.
        name: Its label in the table.

    Returns:
        The evaluation of each split.

    Raises:
        InputError: The folder has no `results.json`, or its files are damaged.
    """
    path, run = epath.Path(folder).expanduser(), None
    if not folder or not path.is_dir() or not (path / "results.json").exists():
        raise InputError(
            f"{folder!r} is not a folder with a results.json. Give an --output of `evaluate`, or "
            "the workdir of a finished run."
        )
    results = files.read_json(path / "results.json")
    kept = path / "predictions.jsonl"
    lines = list(files.json_lines(kept)) if kept.exists() else []
    try:
        if not all("run" in scores for scores in results.values()):
            run = workdir_note(path)
        return {
            split: Evaluation(
                name,
                int(scores["counts"]["acc_cls"]),
                {key: _estimate(scores, key) for key in METRICS},
                scores.get("run", run),
                _rows([line for line in lines if line["split"] == split], scores["count"]),
                int(scores["photos"]),
                int(scores.get("missing", 0)),
                [*scores.get("warnings", ()), *unfinished_warning(run)],
            )
            for split, scores in results.items()
        }
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The results in {path} are damaged, or not from `evaluate` or `train`: {error!r}"
        ) from error


def read_evaluations(
    folders: Sequence[str], names: Sequence[str] = ()
) -> list[dict[str, Evaluation]]:
    """Reads several evaluations, and labels them.

    Args:
        folders: Workdirs, or `--output`s of `evaluate`.
        names: A label for each. Without them, runs are labelled by the config keys in which they
            differ, or by their folders if those keys are many or don't tell them apart.

    Returns:
        What `read_evaluation` gives for each folder.

    Raises:
        InputError: A folder holds no evaluation.
    """
    read = list(map(read_evaluation, folders, names or [x.rstrip("/") for x in folders]))
    notes = [next((x.run for x in each.values()), None) for each in read]
    settings, seeds = differing_settings(notes), [note and note["seed"] for note in notes]

    def label(values: dict[str, Any]) -> str:
        return ", ".join(f"{key}={value}" for key, value in values.items())

    labels = [
        label(own | {"seed": seed} if len(set(seeds)) > 1 else own)
        for own, seed in zip(settings, seeds, strict=True)
    ]
    is_short = 0 < len(settings[0]) <= _MOST_KEYS_IN_A_LABEL
    is_by_keys = not names and is_short and len(set(labels)) == len(labels)
    for each, own, name in zip(read, settings, labels, strict=True):
        renamed: dict[str, Any] = {"name": name, "recipe_name": label(own)} if is_by_keys else {}
        each.update({k: dataclasses.replace(x, settings=own, **renamed) for k, x in each.items()})
    return read


def compare(
    evaluations: Sequence[dict[str, Evaluation]],
    splits: Sequence[str] = (),
    metrics: Sequence[str] = (),
    means_only: bool = False,
) -> list[TableLine]:
    """Compares each run, or each mean over seeds, with the first, and logs their warnings.

    Args:
        evaluations: What `read_evaluation` gives for each folder.
        splits: The splits to show. The default is all of them.
        metrics: The keys of the metrics to show. The default is the paper's three and AUROC.
        means_only: Whether to leave out the runs that are part of a mean.

    Returns:
        The table's lines, split by split.

    Raises:
        InputError: A split or a metric is unknown, or nothing was evaluated.
    """
    known = dict.fromkeys(split for each in evaluations for split in each)
    if missing := [split for split in splits if split not in known]:
        raise InputError(f"No folder has a split {some_of(missing)}, only: {some_of(known, 10)}.")
    if unknown := [name for name in metrics if name not in METRICS]:
        raise InputError(f"No metric {some_of(unknown)}; choose from {', '.join(METRICS)}.")
    if not known:
        raise InputError("None of these runs was evaluated: their data has only a training split.")
    runs = {
        split: [each[split] for each in evaluations if split in each] for split in splits or known
    }
    if len(evaluations) > 1 and all(len(each) == 1 for each in runs.values()):
        logger.warning("No two of these have a split of the same name, so there is no difference.")
    for split, each in runs.items():
        _repeat_warnings(split, each)
    every = [run for each in runs.values() for run in each]
    names = metrics or [
        x for x in _DEFAULT_METRICS if any(r.estimates[x].value is not None for r in every)
    ]
    return [line for split, each in runs.items() for line in _lines(split, each, names, means_only)]


def _repeat_warnings(split: str, runs: Sequence[Evaluation]) -> None:
    """Logs each stored warning once, with the names of the evaluations that have it."""
    names: dict[str, list[str]] = {}
    for run in runs:
        for warning in run.warnings:
            names.setdefault(str(warning), []).append(run.name)
    for warning, each in names.items():
        logger.warning("Warning for %s of %s: %s", split, some_of(each), warning)


def _lines(
    split: str, runs: Sequence[Evaluation], names: Sequence[str], means_only: bool
) -> Iterator[TableLine]:
    groups: list[list[Evaluation]] = []
    for run in runs:
        alike = [group for group in groups if all(map(run.is_reseeding_of, group))]
        if group := next((x for x in alike if x[0].sources == run.sources), None):
            group.append(run)
            continue
        groups.append([run])
        if alike:
            logger.warning(
                "%s: %s and %s have the same config but were trained by different code, so they "
                "are not averaged as seeds.",
                *(split, alike[0][0].name, run.name),
            )
    for group in groups:
        for run in group if len(group) == 1 or not means_only else ():
            estimates = {name: run.estimates[name] for name in names}
            settings = run.settings if len(group) == 1 else None
            yield TableLine(split, run.name, "run", run.count, estimates, {}, run.remark, settings)
        if len(group) > 1:
            values = {name: _values(group, name) for name in names}
            means = {
                x: Estimate(statistics.mean(v) if v else None, None, 0) for x, v in values.items()
            }
            spread = {name: statistics.stdev(each) for name, each in values.items() if each}
            yield TableLine(
                split, _name(group), "mean", group[0].count, means, spread, "", group[0].settings
            )
    if len(groups) == 1 and not means_only:  # Only the seeds are left to compare.
        groups = [[run] for run in runs]
    first, *others = groups
    for group in others:
        name, both = f"{_name(group)} minus {_name(first)}", [*first, *group]
        if not all(a.has_rows_of(b) for a in first for b in group):
            logger.warning(
                "%s: %s is left out, as they weren't scored on the same rows.", split, name
            )
            continue
        if lacking := [run.name for run in both if not run.rows]:
            logger.warning(
                "%s: %s has no interval, since there is no predictions.jsonl of these rows in %s. "
                "Run `evaluate --output=DIR` on each, and compare those folders.",
                *(split, name, some_of(lacking)),
            )
        differences = {key: _difference(group, first, key) for key in names}
        remark = "one side is incomplete" if any(run.remark for run in both) else ""
        yield TableLine(split, name, "difference", first[0].count, differences, {}, remark)


def _difference(group: Sequence[Evaluation], first: Sequence[Evaluation], name: str) -> Estimate:
    """The difference of two groups' means, with an interval from the same resamples for all."""
    values, earlier = _values(group, name), _values(first, name)
    if not values or not earlier:
        return Estimate(None, None, 0)
    interval = None
    if all(name in run.resampled for run in (*first, *group)):
        after, before = (np.mean([run.resampled[name][0] for run in x], 0) for x in (group, first))
        counts = [run.resampled[name][1] for run in (*first, *group)]
        bootstrap = first[0].scorer.bootstrap
        interval = bootstrap.difference_summary(after - before, full_scale(name), counts).interval
    return Estimate(statistics.mean(values) - statistics.mean(earlier), interval, 0)


def _values(group: Sequence[Evaluation], name: str) -> list[float]:
    """Each run's value of a metric. The list is empty unless every run has one."""
    values = [value for run in group if (value := run.estimates[name].value) is not None]
    return values if len(values) == len(group) else []


def _name(group: Sequence[Evaluation]) -> str:
    first, *others = group
    return (
        f"{first.recipe_name or first.name} (mean of {len(group)} seeds)" if others else first.name
    )


def _estimate(scores: Scores, name: str) -> Estimate:
    subset, _, name = name.rpartition(".")
    scores = (scores.get(subset) or {}) if subset else scores
    if scores.get(name) is None:  # Older files have fewer metrics.
        return Estimate(None, None, 0)
    bounds = scores["intervals"][name]
    interval = (float(bounds[0]), float(bounds[1])) if bounds else None
    return Estimate(float(scores[name]), interval, scores["counts"][name])


def _rows(lines: Sequence[Fields], count: int) -> list[Row]:
    """Reads the stored rows. There are none if the file is left over from another evaluation."""
    rows = [
        Row(_record(line), _result(line), line.values.get("edited_word_logit"))
        for line in lines
        if len(lines) == count
    ]
    return sorted(rows, key=lambda row: (*_question(row.record), str(row.record.photo.key)))


def _question(row: Record) -> tuple[Any, ...]:
    return portable_key(row.photo), row.query, row.boxes


def _record(line: Fields) -> Record:
    words, edited = split_words(line["query"]), line["edited_word"]
    boxes = line.values.get("true_boxes") or filter(None, [line["true_box"]])
    return Record(
        FilePhoto(line["photo"], None, str(line["photo"])),
        words,
        None,
        line["split"],
        (split_words(line["counterpart"]),) if "counterpart" in line else (),
        None if edited is None else words.index(edited),
        labelled_wrong_words=tuple(line.values.get("wrong_words", ())),
    ).with_boxes([tuple(box) for box in boxes])


def _result(line: Fields) -> Result | None:
    if "found" not in line:  # The row wasn't answered.
        return None
    return Result(
        line["query"],
        line["found"],
        math.nan if line["probability"] is None else line["probability"],
        line["box"],
        line["best_box"] or NO_BOX,
        line["mismatch"],
        line.values.get("boxes", []),
        box_probability=line.values.get("box_probability"),
        status=line.values.get("status", "not_found"),
    )
