"""The `evaluate` command on a trained model: it chooses the rows, and notes their caveats."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
from etils import epath
from ml_collections import ConfigDict

from crec_jax.data import read_records
from crec_jax.evaluation.metrics import Answered
from crec_jax.evaluation.report import named_splits, publish
from crec_jax.evaluation.run import answer_split, tuned_classes
from crec_jax.evaluation.run_notes import run_metadata
from crec_jax.predict.forward import Runner
from crec_jax.predict.loading import TrainedModel
from input_pipeline.dataset import check_photos
from input_pipeline.errors import InputError, some_of
from input_pipeline.leakage import find_overlap
from input_pipeline.records import Record

_MANY_UNKNOWN = 0.1  # Rare words and typos don't explain a greater share of unknown words.


def evaluate_with_baselines(
    model: TrainedModel,
    name: str,
    splits: Mapping[str, Sequence[Record]],
    training_photos: Collection[str] | None,
    output: epath.Path | None,
    progress: Mapping[str, int] | None = None,
) -> None:
    """Evaluates a model, with its baselines. Every host calls this, and host 0 reports.

    Args:
        model: The model to evaluate.
        name: What the report calls it.
        splits: The rows of each split.
        training_photos: The workdir's list of training photos, or None if it has none.
        output: A folder for `results.json`, `predictions.jsonl` and `report.html`. Without one,
            the tables are only printed.
        progress: How far training has come, if it hasn't finished.
    """
    is_writer, config = jax.process_index() == 0, model.config
    if output and is_writer:  # An unwritable folder fails now, not after the work.
        output.mkdir(parents=True, exist_ok=True)
    runner, classes = Runner.for_evaluation(model.family), tuned_classes(model)
    answered = {key: answer_split(model, runner, x, True, classes) for key, x in splits.items()}
    if not is_writer:
        return
    run = run_metadata(config, model.code, progress, model.skips_verifier)
    notes = {
        key: {"warnings": list(caveats(split, config, training_photos)), "run": run}
        for key, split in answered.items()
    }
    publish(name, describe(model), answered, notes, output)


def describe(model: TrainedModel) -> str:
    """Says what a model is and how it was calibrated, for the first paragraph of a report."""
    if (model.calibration.scale, model.calibration.shift) == (1, 0):
        how = "Its probabilities are not calibrated: no pairs were held out of its training."
    elif model.config.init_from:
        how = (
            "It was fine-tuned, and keeps its earlier calibration unless it held out enough pairs."
        )
    else:
        how = "Its probabilities were calibrated on photos held out of training."
    if model.skips_verifier:
        how += " It answered with --skip_verifier."
    return f"The {model.config.preset or 'default'} preset at step {model.step:,}. {how}"


def choose_splits(
    config: ConfigDict,
    annotations: Sequence[str],
    images: str | None,
    columns: str | None,
    names: Sequence[str],
) -> dict[str, list[Record]]:
    """Reads the rows to evaluate on, and checks their photos.

    Args:
        config: The model's config, whose data is used if `annotations` is empty.
        annotations: The files of `--annotations`.
        images: The folder of `--images`.
        columns: The value of `--columns`.
        names: The splits of `--split`. Without any, the evaluation splits are chosen.

    Returns:
        The rows of each chosen split.

    Raises:
        InputError: A file or a photo is faulty, or a split doesn't exist.
    """
    source = copy.deepcopy(config)
    if annotations:  # The workdir's photos and columns belong to its own annotations.
        source.data.update(annotations=tuple(annotations), images="", columns="", test_share=0.0)
    source.data.images = images or source.data.images
    source.data.columns = columns or source.data.columns
    is_scenes = source.scenes.train and not source.data.annotations
    if is_scenes and (unknown := set(names) - {"train", "val"}):
        raise InputError(
            f"No split {some_of(sorted(unknown))} without --annotations: the built-in scenes "
            "have train and val."
        )
    try:
        records = read_records(source, names or ["val"])
    except InputError as error:
        if annotations or not source.data.annotations:
            raise
        raise InputError(
            f"{error}\nThat is the data this model was trained with. Name other data, or its "
            "new place, with --annotations and --images."
        ) from error
    splits = named_splits(records, names, config.data.train_split, with_unsplit=bool(annotations))
    if not splits:
        raise InputError("There are no rows to evaluate: config.scenes.val is 0.")
    for rows in splits.values():
        check_photos(rows, jax.process_index(), jax.process_count())
    return splits


def caveats(
    split: Answered, config: ConfigDict, training_photos: Collection[str] | None
) -> Iterator[str]:
    """Warns of training photos, of queries that were cut, and of many unknown words."""
    records, limit = split.records, config.data.max_words
    photos = {row.photo for row in records}
    if training_photos is None:
        if records[0].split == config.data.train_split:
            yield "This is the training split. If the model was trained on it, it is flattered."
    else:
        yield from find_overlap(photos, training_photos, split.hashes).warnings(len(photos))
    if config.family == "photos":
        return  # It refuses long queries and unknown words, as `not_understood_share` shows.
    if cut := sum(len(row.query) > limit for row in records):
        yield f"{cut:,} of the queries were cut to the {limit} words that the model reads."
    words = sum(min(len(row.query), limit) for row in records)
    beyond = sum(len(row.query) for row in records) - words
    unknown = sum(len(result.unchecked) for result in split.results if result) - beyond
    if (share := unknown / words) > _MANY_UNKNOWN:
        yield f"{share:.0%} of the words are unknown to the model, and so are not checked."
