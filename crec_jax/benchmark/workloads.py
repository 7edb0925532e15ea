"""The benchmark's workloads: the real forward pass, train step and loader, on random weights."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from crec_jax.benchmark import samples
from crec_jax.benchmark.counting import count_flops
from crec_jax.benchmark.feeding import Feed
from crec_jax.memory import keep_freed_memory
from crec_jax.models.backbones.owlvit import OwlVit
from crec_jax.models.build import CRecFamily
from crec_jax.models.parts import build_part
from crec_jax.predict.forward import Runner
from crec_jax.training.plan import batch_layout
from crec_jax.training.state import first_state, initial_weights, replicate
from crec_jax.training.step import box_loss_fn, make_train_step
from input_pipeline import loader
from input_pipeline.records import Record, by_photo
from input_pipeline.stages import plan_stages
from input_pipeline.vocabulary import Vocabulary

_FROZEN_WORD_WIDTH = 300  # The width of GloVe's vectors.
_TRAINING_PHOTOS = 1024  # grain's shuffle takes milliseconds an item when there are only a few.
_STEPS_ON_ACCELERATORS = 20  # In one timed call, so that the queue of steps fills as in a run.


class Work(NamedTuple):
    """A call to be timed, and how much it does."""

    call: Callable[[], Any]
    queries: int
    flops: int  # On all devices together.
    devices: int
    feed: Feed | None = None  # For training, whose `call` repeats one batch without the loader.


def random_family(config: ConfigDict) -> CRecFamily:
    """Builds the config's model with a made-up vocabulary, and reads no pretrained weights."""
    model = config.model
    width = model.word_width if model.word_vectors == "learned" else _FROZEN_WORD_WIDTH
    if model.word_vectors == "owlvit" and isinstance(
        backbone := build_part("backbone", model), OwlVit
    ):
        width = backbone.tower.text_width
    return CRecFamily(config, Vocabulary(samples.WORDS), width)


def training_batches(
    family: Any, layout: loader.Layout, queries: int, records: list[Record] | None = None
) -> Any:
    """Makes batches of the second stage, which costs the most because every loss is on.

    Args:
        family: The model family, whose featurizer makes the arrays.
        layout: The number of photos in a batch, and how the devices share them.
        queries: The number of queries on each photo.
        records: The rows to draw from. The default is random pairs on random JPEG files.

    Returns:
        A function from a step's number to its batch.
    """
    data = family.config.data
    records = records or samples.random_records(_TRAINING_PHOTOS, -(-queries // 2), data.max_words)
    stage = plan_stages(records, queries, True)[1]
    return loader.TrainingBatches(stage, family.featurizer, layout, data.negatives, 0)


class Workloads:
    """The workloads of one config. Every query has `data.max_words` words, and none is padding."""

    def __init__(self, config: ConfigDict) -> None:
        keep_freed_memory()
        self._config, self._family = config, random_family(config)
        self._evaluator = Runner.for_evaluation(self._family)
        batch = training_batches(self._family, loader.Layout(1), 2)(0)
        photo, query = jax.tree.map(lambda x: x[0], (batch.photo, batch.query))
        self._weights = initial_weights(self._family, photo, query, config.seed)

    def single_query(self) -> Work:
        """Returns one query on one photo, as `Predictor` runs it."""
        return self._answering(Runner(self._family, 1, 1, jax.local_devices()[:1]), 1, 1)

    def evaluation(self, queries: int) -> Work:
        """Returns one batch of `evaluate`, with this many queries on each photo."""
        photos = self._config.eval.photos_per_device * jax.local_device_count()
        return self._answering(self._evaluator, photos, queries)

    @contextlib.contextmanager
    def training(self, queries: int) -> Iterator[Work]:
        """Yields steps of `train`, with this many queries on each photo."""
        config = ConfigDict(self._config.to_dict())
        config.train.queries_per_photo = queries
        batches = training_batches(self._family, batch_layout(config), queries)
        step = make_train_step(box_loss_fn(self._family), config)
        state = replicate(first_state(config, self._weights, self._family.frozen))
        first, stage_steps = batches(0), np.array([0, 10_000], np.int32)
        flops = count_flops(jax.make_jaxpr(step)(state, first, stage_steps, None).jaxpr)
        is_cpu, devices = jax.default_backend() == "cpu", jax.local_device_count()
        steps, size = 1 if is_cpu else _STEPS_ON_ACCELERATORS, config.train.batch_size

        def take_steps(stream: Iterable[loader.Batch]) -> Any:
            nonlocal state
            for batch in stream:
                state, _ = step(state, batch, stage_steps, None)
            return state

        feed = Feed(take_steps, batches, 0 if is_cpu else config.data.workers, size, steps)
        call = functools.partial(take_steps, [first] * steps)
        yield Work(call, steps * size, steps * flops * devices, devices, feed)

    def _answering(self, runner: Runner, photos: int, queries: int) -> Work:
        records = samples.random_records(photos, queries, self._config.data.max_words)
        groups = by_photo(records).items()
        batch = runner.pack([(photo, [r.query for r in rows[:queries]]) for photo, rows in groups])
        weights = runner.place(self._weights)
        flops = count_flops(jax.make_jaxpr(lambda w: runner.launch(w, batch))(weights).jaxpr)
        devices = batch.photo_index.shape[1]
        return Work(
            lambda: runner.answer(weights, batch), photos * queries, flops * devices, devices
        )
