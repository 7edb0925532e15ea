"""A task supplies the data, the model and the loss of a run.

The checks, the training step, the loop and the workdir are the same for every task.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from etils import epath
from ml_collections import ConfigDict
from PIL import Image

from crec_jax.training.box_task import BoxTask
from crec_jax.training.step import LossFn
from crec_jax.weights import Weights
from crec_jax.workdir.checkpoints import Checkpoint
from crec_jax.workdir.run import Run, Workdir
from input_pipeline.loader import Layout
from input_pipeline.records import Photo


class Task(Protocol):
    """What the training loop needs from a kind of model. Its constructor checks the data."""

    num_rows: int  # The number of training rows.
    stage_steps: tuple[int, int]  # The length of each stage that the config asks for.
    data_fingerprint: str  # Identifies the training rows and their order.
    has_false_queries: bool  # Whether the second stage trains on queries that match nothing.
    train_digests: Mapping[Photo, str]  # The `Photo.digest` of each training photo.
    holdout_digests: Mapping[Photo, str]

    # `build_model` sets these.
    loss_fn: LossFn
    frozen_inputs: Any  # The last argument of `loss_fn`: arrays that no checkpoint stores.
    frozen_paths: Sequence[str]  # The model's own weights that training leaves unchanged.
    base_revision: str  # The revision of the pretrained model that an adapter is trained in.

    def build_model(self, resumed: Workdir | None, parent: Workdir | None) -> None:
        """Builds the model and its loss.

        Args:
            resumed: The workdir of the run that resumes, or None for a new run.
            parent: The workdir that `config.init_from` names, if a new run starts from one.

        Raises:
            InputError: A pretrained file is missing, or the config doesn't fit `parent`.
        """

    def batches(self, run: Run) -> Callable[[int], Any]:
        """Returns a picklable function from the number of finished steps to this host's batch."""

    def initial_weights(self, batch: Any, inherited: Weights | None) -> Weights:
        """Creates the weights of a new run.

        Args:
            batch: An example batch, which gives the shapes.
            inherited: The weights of `config.init_from`, if there are any.

        Returns:
            Every weight and BatchNorm statistic, under its path.
        """

    def save(self, directory: epath.Path) -> None:
        """Writes what the model needs beside its config and weights, such as its vocabulary."""

    def validate(
        self, run: Run, step: int, weights: Weights
    ) -> tuple[dict[str, Any], Image.Image | None]:
        """Scores a checkpoint on the holdout.

        Args:
            run: The run's description.
            step: The number of finished steps.
            weights: The EMA weights at that step.

        Returns:
            The checkpoint's metadata, and a picture of some answers if there is one. The metadata's
            "holdout" scores are logged, and the checkpoint with the greatest "rank" is kept as the
            best.
        """

    def finish(self, run: Run, workdir: Workdir, best: Checkpoint | None) -> dict[str, Any]:
        """Evaluates a finished run.

        Args:
            run: The run's description.
            workdir: Where the results are written.
            best: The best checkpoint, if `validate` ranked any.

        Returns:
            The scores of each evaluation split.
        """


def create_task(config: ConfigDict, layout: Layout, stored: Run | None) -> Task:
    """Creates the task of `config.family`, and reads and checks its data.

    Args:
        config: The run's config.
        layout: How each batch is shared among hosts and devices.
        stored: The run that resumes, or None for a new one.

    Returns:
        The task, whose model is not built yet.

    Raises:
        InputError: The data is faulty.
    """
    if config.family == "lvlm":
        from crec_jax.diagnostics.lvlm.task import AdapterTask

        return AdapterTask(config, layout)
    return BoxTask(config, layout, stored)
