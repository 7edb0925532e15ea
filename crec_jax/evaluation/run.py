"""Evaluates a trained model on splits of records."""

import json
import logging
from collections.abc import Mapping, Sequence

import jax
from etils import epath

from crec_jax import drawing
from crec_jax.evaluation import summary
from crec_jax.evaluation.answered import Answered, answer_split
from crec_jax.evaluation.metrics import accuracies
from crec_jax.evaluation.samples import draw_samples
from crec_jax.evaluation.scores import Decisions, Scorer, Scores, with_edited_word
from crec_jax.inference.runner import Runner
from crec_jax.inference.workdir import TrainedModel
from input_pipeline.files import write_atomically
from input_pipeline.records import Record

logger = logging.getLogger(__name__)

Results = dict[str, Scores]


def evaluate(
    model: TrainedModel,
    splits: Mapping[str, Sequence[Record]],
    output: epath.Path | None = None,
    *,
    runner: Runner | None = None,
) -> Results:
    """The quick evaluation that ends a run, without baselines. Every host calls this.

    Host 0 prints a table for each split, and writes `results.json` and `samples.png` to `output`.
    """
    runner = runner or default_runner(model)
    answered = {name: answer_split(model, runner, rows, False) for name, rows in splits.items()}
    results = {name: score_split(split) for name, split in answered.items()}
    if jax.process_index() > 0:
        return results
    for name, scores in results.items():
        print(summary.tables(name, scores)[0].text(), end="\n\n", flush=True)
    if not splits:
        logger.warning("The data has no split but the training one, so nothing was evaluated.")
    if output:
        write_results(results, output)
        if splits:
            drawing.save_picture(draw_samples(answered.values()), output / "samples.png")
            logger.info("Wrote results.json and samples.png in %s.", output)
    return results


def default_runner(model: TrainedModel) -> Runner:
    """A runner with the shapes of `config.eval`."""
    sizes = model.config.eval
    return Runner(model.family, sizes.photos_per_device, sizes.queries_per_device)


def score_split(split: Answered, baselines: Mapping[str, Decisions] | None = None) -> Scores:
    """A split's entry in `results.json`."""
    scorer, own = Scorer(split.records), Decisions.of(split)
    told = scorer.has_edited_word
    scores = scorer.score(own) | accuracies(split.outcomes)
    scores["photos"] = len({row.photo for row in split.records})
    scores["edited_word_given"] = (
        scorer.score(with_edited_word(split), told) if told.any() else None
    )
    scores["by_attribute"] = scorer.by_attribute(own)
    if baselines:
        scores["baselines"] = {name: scorer.score(method) for name, method in baselines.items()}
    return scores


def write_results(results: Results, output: epath.Path) -> None:
    """Writes `results.json`."""
    write_atomically(output / "results.json", json.dumps(results, indent=2) + "\n")
