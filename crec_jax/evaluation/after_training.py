"""The evaluation that ends training. Its only baseline is the model that the run started from."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence

import jax
from PIL import Image

from crec_jax import drawing
from crec_jax.evaluation import report, summary
from crec_jax.evaluation.evaluate import caveats, describe
from crec_jax.evaluation.metrics import Answered
from crec_jax.evaluation.run import Results, answer_split, tuned_classes
from crec_jax.photos.model import PhotosFamily
from crec_jax.predict.forward import Runner
from crec_jax.predict.loading import TrainedModel
from crec_jax.workdir.run import Workdir
from input_pipeline.errors import InputError
from input_pipeline.records import Photo, Record
from input_pipeline.transient import is_transient

logger = logging.getLogger(__name__)

_PRETRAINED = ("owlvit", "siglip", "verifier", "reader")
_SAMPLE_PHOTOS = 8
_SAMPLE_SIDE = 320  # In pixels.
_SAMPLES_TITLE = (
    "Under each photo: a true query, whose right box is dashed, then a counterfactual, "
    "which should be not found."
)


def evaluate(
    model: TrainedModel,
    splits: Mapping[str, Sequence[Record]],
    workdir: Workdir | None = None,
    *,
    runner: Runner | None = None,
) -> Results:
    """Scores a finished run. Every host calls this, and host 0 prints tables and writes the files.

    Args:
        model: The run's best weights. The model of its `config.init_from` is scored beside it.
        splits: The records of each split, by the split's name.
        workdir: Gets `results.json`, `predictions.jsonl`, `report.html` and `samples.png`.
        runner: A runner of this model that has been compiled already, if there is one.

    Returns:
        The metrics of each split.
    """
    before = _answers_before(model, splits) if splits and model.config.init_from else {}
    runner, classes = runner or Runner.for_evaluation(model.family), tuned_classes(model)
    answered = {
        name: answer_split(model, runner, rows, False, classes) for name, rows in splits.items()
    }
    results = {name: split.scores(before=before.get(name)) for name, split in answered.items()}
    seen = workdir.read_training_photos() if workdir else None
    for name, scores in results.items():
        scores["warnings"] = [
            *caveats(answered[name], model.config, seen),
            *summary.warnings(scores),
        ]
    if jax.process_index() > 0:
        return results
    for name, scores in results.items():
        summary.show(name, scores, summary.tables(name, scores)[:1])
    if not splits:
        logger.warning(
            "The data has no split but the training one, so nothing was evaluated.%s",
            " With more photos, config.data.test_share holds some out."
            * bool(model.config.init_from),
        )
    if workdir:
        summary.write_results(results, answered, workdir.path)
    if workdir and splits:
        report.write_report(workdir.path.name, describe(model), answered, results, workdir.path)
        drawing.save_picture(draw_samples(answered.values()), workdir.path / "samples.png")
        logger.info(
            "Wrote results.json, predictions.jsonl, report.html and samples.png in %s.",
            workdir.path,
        )
    return results


def _answers_before(
    model: TrainedModel, splits: Mapping[str, Sequence[Record]]
) -> dict[str, Answered]:
    """Answers the splits with the model of `init_from`, unless that is gone."""
    config = model.config
    overrides = {"eval": config.eval, "dtype": config.dtype, "data.workers": config.data.workers}
    if isinstance(model.family, PhotosFamily):  # They may be folders, to work offline.
        overrides |= {f"photos.{name}": config.photos[name] for name in _PRETRAINED}
    try:
        parent = TrainedModel.load(config.init_from, overrides)
    except InputError as error:
        if is_transient(error):
            raise
        logger.warning("The model of config.init_from is not scored. %s", error)
        return {}
    logger.info("Scoring the model that the run started from.")
    runner, classes = Runner.for_evaluation(parent.family), tuned_classes(model)
    answers = {name: answer_split(parent, runner, x, False, classes) for name, x in splits.items()}
    if isinstance(parent.family, PhotosFamily):
        parent.family.unload()
    return answers


def draw_samples(splits: Iterable[Answered]) -> Image.Image:
    """Draws the first photos of the splits in turn, so they aren't picked by how the model did.

    Each photo is shown with its first true query and its first counterfactual.
    """

    def first_rows(split: Answered) -> list[tuple[Answered, list[int]]]:
        first: dict[Photo, dict[bool, int]] = {}
        for index, record in enumerate(split.records):
            first.setdefault(record.photo, {}).setdefault(record.is_counterfactual, index)
        return [(split, [rows[label] for label in sorted(rows)]) for rows in first.values()]

    turns = itertools.chain(*itertools.zip_longest(*map(first_rows, splits)))
    panels = []
    for split, rows in itertools.islice(filter(None, turns), _SAMPLE_PHOTOS):
        records = [split.records[row] for row in rows]
        targets = [box for record in records for box in record.boxes]
        results = [result for row in rows if (result := split.results[row])]
        panels.append(drawing.draw_results(records[0].photo.load(), results, _SAMPLE_SIDE, targets))
    return drawing.contact_sheet(panels, _SAMPLES_TITLE)
