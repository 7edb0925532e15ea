"""The full evaluation: baselines, every row's prediction, and the report."""

import dataclasses
import json
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
from etils import epath

from crec_jax.evaluation import report, summary
from crec_jax.evaluation.answered import Answered, answer_split
from crec_jax.evaluation.baselines import baselines
from crec_jax.evaluation.caveats import caveats
from crec_jax.evaluation.run import default_runner, score_split, write_results
from crec_jax.inference.workdir import TrainedModel
from input_pipeline.files import write_atomically
from input_pipeline.records import Record

logger = logging.getLogger(__name__)


def study(
    model: TrainedModel,
    name: str,
    splits: Mapping[str, Sequence[Record]],
    training_photos: Collection[str] | None,
    output: epath.Path | None,
) -> None:
    """Every host calls this. Host 0 prints the tables, and writes the three files to `output`."""
    is_writer = jax.process_index() == 0
    if output and is_writer:  # Fails now rather than after the work.
        output.mkdir(parents=True, exist_ok=True)
    runner = default_runner(model)
    answered = {key: answer_split(model, runner, rows, True) for key, rows in splits.items()}
    if not is_writer:
        return
    sections = []
    for key, split in answered.items():
        others, warnings = baselines(split), list(caveats(split, model.config, training_photos))
        scores = score_split(split, others) | {"warnings": warnings}
        for table in summary.tables(key, scores, intervals=False):
            print(table.text(), end="\n\n", flush=True)
        for warning in warnings:
            logger.warning("Warning for %s: %s", key, warning)
        sections.append(report.Section(key, split, others, scores))
    if not output:
        logger.info("Give --output DIR for results.json, predictions.jsonl and report.html.")
        return
    write_results({section.name: section.scores for section in sections}, output)
    lines = (line for key, split in answered.items() for line in _prediction_lines(key, split))
    write_atomically(output / "predictions.jsonl", "".join(lines))
    write_atomically(output / "report.html", report.render(model, name, sections))
    logger.info("Wrote results.json, predictions.jsonl and report.html in %s.", output)


def _prediction_lines(name: str, split: Answered) -> Iterator[str]:
    for index, (row, result) in enumerate(zip(split.records, split.results, strict=True)):
        line = {
            "split": name,
            "photo": row.photo.key,
            **dataclasses.asdict(result),
            "confidence": float(split.predictions.confidence[index]),
            "is_counterfactual": row.is_counterfactual,
            "true_box": row.box,
            "iou": float(split.iou[index]) if row.box else None,
            "edited_word": None if row.attribute_index is None else row.query[row.attribute_index],
            "attribute_type": row.attribute_type and row.attribute_type.name.lower(),
        }
        yield json.dumps(line) + "\n"
