"""Trains TransBind's binding module inside a frozen LVLM, on suites of minimal pairs."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict
from PIL import Image

from crec_jax.data import inspect_on_all_hosts
from crec_jax.diagnostics.edited import unedited
from crec_jax.diagnostics.lvlm import adapter
from crec_jax.diagnostics.lvlm.inputs import PairBatches, fingerprint, read_pairs
from crec_jax.weights import Weights
from crec_jax.workdir.checkpoints import Checkpoint
from crec_jax.workdir.run import Run, Workdir
from input_pipeline.loader import Layout
from input_pipeline.records import Photo

logger = logging.getLogger(__name__)


class AdapterTask:
    """A run of the `lvlm` family. `crec_jax.training.task.Task` describes its parts."""

    frozen_paths: Sequence[str] = ()
    has_false_queries = False

    def __init__(self, config: ConfigDict, layout: Layout) -> None:
        self._config, self._layout = config, layout
        self._pairs = pairs = read_pairs(config)
        self.data_fingerprint, self.num_rows = fingerprint(pairs), 2 * len(pairs)
        photos = dict.fromkeys(unedited(side.photo) for pair in pairs for side in pair.sides)
        files = inspect_on_all_hosts(photos)
        # For a file that couldn't be read, `digest` raises the error that names it.
        self.train_digests: Mapping[Photo, str] = {
            photo: files[photo].digest if photo in files else photo.digest() for photo in photos
        }
        self.holdout_digests: Mapping[Photo, str] = {}
        by_epochs = math.ceil(sum(config.train.epochs) * len(pairs) / layout.photos)
        self.stage_steps: tuple[int, int] = 0, config.train.num_steps or by_epochs

    def build_model(self, resumed: Workdir | None, parent: Workdir | None) -> None:
        """Loads the LVLM, at the revision that an earlier run was trained in."""
        if parent:
            adapter.check_same_module(self._config, parent.read_run().config)
        earlier = resumed or parent
        revision = earlier.read_run().base_revision if earlier else ""
        self._lvlm = adapter.load_base(self._config, revision)
        self.base_revision = self._lvlm.checkpoint.revision
        self.loss_fn, self.frozen_inputs = adapter.make_loss_fn(self._lvlm, self._config)

    def batches(self, run: Run) -> Callable[[int], Any]:
        """Caches the output of the layers below the module, and returns batches of it."""
        config = self._config
        return PairBatches(self._lvlm, config.lvlm.layer, self._pairs, self._layout, config.seed)

    def initial_weights(self, batch: Any, inherited: Weights | None) -> Weights:
        """Returns the inherited module, or else a random one."""
        return inherited or adapter.random_weights(self._config, batch)

    def save(self, directory: epath.Path) -> None:
        """Writes nothing, since the config names the LVLM and its tokenizer."""

    def validate(
        self, run: Run, step: int, weights: Weights
    ) -> tuple[dict[str, Any], Image.Image | None]:
        """Ranks nothing, so the newest checkpoint is the one that loads."""
        return {}, None

    def finish(self, run: Run, workdir: Workdir, best: Checkpoint | None) -> dict[str, Any]:
        """Returns no scores, since `diagnose` is what measures an LVLM."""
        logger.info("Finished. Measure it with `diagnose --model=%s`.", workdir.path)
        return {}
