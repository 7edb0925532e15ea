"""Trains a model that predicts boxes: first on true queries, then on counterfactual pairs."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict
from PIL import Image

from crec_jax.data import read_dataset
from crec_jax.evaluation.after_training import draw_samples, evaluate
from crec_jax.evaluation.holdout import calibrate
from crec_jax.evaluation.run import Results, collect, read_batches
from crec_jax.photos.class_names import as_asked
from crec_jax.photos.model import PhotosFamily
from crec_jax.predict.calibration import Calibration
from crec_jax.predict.forward import Runner
from crec_jax.predict.loading import TrainedModel, family_class, read_family
from crec_jax.training.state import initial_weights
from crec_jax.training.step import box_loss_fn
from crec_jax.weights import Weights, flatten, nest
from crec_jax.workdir.checkpoints import Checkpoint
from crec_jax.workdir.run import Run, Workdir
from input_pipeline import loader
from input_pipeline.dataset import check_photos
from input_pipeline.errors import InputError
from input_pipeline.records import Photo
from input_pipeline.stages import Stage, plan_stages

logger = logging.getLogger(__name__)


class BoxTask:
    """Trains a `Family` on records, and evaluates it. `training.task.Task` describes its parts."""

    frozen_inputs: Any = None
    base_revision = ""

    def __init__(self, config: ConfigDict, layout: loader.Layout, stored: Run | None) -> None:
        self._config, self._layout = config, layout
        self.dataset = data = read_dataset(config, stored.data_fingerprint if stored else None)
        self.data_fingerprint, self.num_rows = data.fingerprint(), len(data.train)
        self.train_digests: Mapping[Photo, str] = check_photos(data.train, known=data.photos)
        self.holdout_digests: Mapping[Photo, str] = check_photos(data.holdout, known=data.photos)
        for rows in data.evaluation.values():
            check_photos(rows, known=data.photos)
        train, self._rows = config.train, data.train
        if config.init_from and config.family == "photos" and config.photos.num_proposals:
            self._rows = list(map(as_asked, data.train))
        first, second = plan_stages(self._rows, train.queries_per_photo, train.counterfactuals)
        if config.init_from:  # True queries alone would teach a trained head to accept everything.
            first = dataclasses.replace(first, trains_match=False)
        self.stages = first, second
        self.stage_steps = stage_steps(config, self.stages, layout)
        has_false_rows = any(row.is_counterfactual for row in data.train)
        self.has_false_queries = bool(train.counterfactuals and has_false_rows)

    def build_model(self, resumed: Workdir | None, parent: Workdir | None) -> None:
        """Reads the vocabulary of the run that resumes, or builds one from the training rows."""
        config = self._config
        if resumed:
            self.family = read_family(resumed, config)
        else:
            inherited = read_family(parent, parent.read_run().config) if parent else None
            self.family = family_class(config).create(config, self.dataset.train, inherited)
        self.loss_fn = box_loss_fn(self.family)
        self.frozen_paths: Sequence[str] = self.family.frozen
        self._runner = Runner.for_evaluation(self.family)

    def batches(self, run: Run) -> Callable[[int], Any]:
        """Fills the feature caches, fits any detectors, and returns both stages' batches."""
        config, rows = self._config, self._rows
        queries = dict.fromkeys(query for row in rows for query in (row.query, *row.counterparts))
        self.family.prepare(list(dict.fromkeys(row.photo for row in rows)), list(queries))
        if isinstance(self.family, PhotosFamily) and config.init_from:
            self.family.fit_detectors()
            self.family.unload()
        shared = self.family.training_featurizer, self._layout, config.data.negatives
        stages = [
            loader.TrainingBatches(stage, *shared, config.seed + index) if steps else None
            for index, (stage, steps) in enumerate(zip(self.stages, run.stage_steps, strict=True))
        ]
        return functools.partial(loader.batch_of_run, stages, run.stage_steps[0])

    def initial_weights(self, batch: Any, inherited: Weights | None) -> Weights:
        """Returns the inherited weights, or else random ones with the pretrained parts loaded."""
        photo, query = jax.tree.map(lambda x: x[0, :1], (batch.photo, batch.query))
        weights = initial_weights(self.family, photo, query, self._config.seed, inherited)
        return weights if inherited else flatten(self.family.load_pretrained(nest(weights)))

    def save(self, directory: epath.Path) -> None:
        """Writes the vocabulary."""
        self.family.save(directory)

    def validate(
        self, run: Run, step: int, weights: Weights
    ) -> tuple[dict[str, Any], Image.Image | None]:
        """Calibrates a checkpoint, and ranks it by Acc-Cf, or by Acc-Box before the second stage.

        Any checkpoint of the second stage outranks those of the first, whose untrained
        counterfactual head could score 50 by rejecting everything. The later step wins a tie, and
        so the last one is the best when there is no holdout.
        """
        workers, holdout = run.config.data.workers, self.dataset.holdout
        knows_pairs = bool(step > run.stage_steps[0] and run.config.train.counterfactuals)
        calibration, scores, samples = Calibration(**run.calibration), {}, None
        if holdout:
            batches = list(read_batches(self._runner, weights, holdout, workers))
            calibration = calibrate(batches, holdout, calibration, knows_pairs)
            # The checkpoints differ only in the network, so the verifier isn't run to rank them.
            answered = collect(holdout, batches, calibration.without_verifier())
            scores = answered.accuracies.figures() if answered.accuracies else {}
            samples = draw_samples([answered]) if jax.process_index() == 0 else None
        has_pairs = knows_pairs and any(row.is_counterfactual for row in holdout)
        rank = [int(knows_pairs), scores.get("acc_cf" if has_pairs else "acc_box", 0.0), step]
        return {"rank": rank, "calibration": calibration._asdict(), "holdout": scores}, samples

    def finish(self, run: Run, workdir: Workdir, best: Checkpoint | None) -> Results:
        """Evaluates the best weights on every split but the training one."""
        if isinstance(self.family, PhotosFamily):
            self.family.unload()  # The model of `init_from` loads its own encoders and verifier.
        model = TrainedModel.read(workdir, self._config, self.family, best, run)
        results = evaluate(model, self.dataset.evaluation, workdir, runner=self._runner)
        if not model.can_reject and jax.process_index() == 0:
            logger.warning(
                "This model can't reject a query, because it was not trained on false ones: it "
                "will find a box for any phrase. To teach it, train the second stage on rows "
                "without a box, or on the pairs that `generate` makes."
            )
        return results


def stage_steps(
    config: ConfigDict, stages: Sequence[Stage], layout: loader.Layout
) -> tuple[int, int]:
    """Converts the config's epochs into steps.

    Args:
        config: The run's config.
        stages: The rows of both stages.
        layout: Gives the number of photos in a batch.

    Returns:
        The number of steps in each stage. A stage without rows gets none.

    Raises:
        InputError: Neither stage would get a step.
    """
    first, second = (
        epochs * stage.steps_per_epoch(layout.photos)
        for epochs, stage in zip(config.train.epochs, stages, strict=True)
    )
    if not stages[0].photos or not first + second:
        raise InputError(
            "There is nothing to train on: no training row has a box, "
            "or the only stage with rows has 0 epochs."
        )
    total = config.train.num_steps or max(round(first + second), config.train.min_steps, 2)
    if config.train.num_steps and first and second:
        first, second = config.train.epochs
    last = round(total * second / (first + second))
    if first and second:  # However short the run, both stages get a step.
        last = max(min(last, total - 1), 1)
    return total - last, last
