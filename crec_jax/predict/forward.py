"""The forward pass over many photos, which evaluation, prediction and the benchmark share."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import ArrayLike

from crec_jax.config import tunable_values, with_values
from crec_jax.models.interface import Family, model_for
from crec_jax.models.outputs import MASKED, Outputs
from crec_jax.weights import Weights, nest
from input_pipeline import loader
from input_pipeline.errors import InputError

# Starting a worker process takes about as long as loading this many batches.
_BATCHES_PER_WORKER = 16


class Runner:
    """Runs a network on this host's devices alone, so that hosts need not keep in step.

    Each photo is encoded once, and its queries fill a fixed number of slots. Two compiled programs
    therefore serve every request.

    Its `Outputs` are NumPy arrays with one row for each query, in place of the axes P and Q. Their
    boxes are in each upright photo's own pixels. `word_logits` is NaN for padding and for words
    that the network doesn't know, and the fields that only training needs are None.
    """

    def __init__(
        self, family: Family, photos: int, slots: int, devices: Sequence[Any] | None = None
    ) -> None:
        """Compiles nothing yet.

        Args:
            family: The network and its preprocessing.
            photos: The photos that each device encodes at once.
            slots: The queries that each device answers at once.
            devices: The devices to run on. By default, all of this host's.
        """
        self.family = family
        self._devices = list(devices or jax.local_devices())
        self._size = len(self._devices) * photos
        # This turns requests into a batch. It holds no JAX object, so that workers can run it.
        size: dict[str, Any] = {"devices": len(self._devices), "photos": photos, "slots": slots}
        self.pack: Any = functools.partial(loader.photo_batch, featurizer=family.featurizer, **size)
        mesh = jax.sharding.Mesh(np.array(self._devices), ("devices",))
        everywhere, split = jax.P(), jax.P("devices")
        self._everywhere = jax.NamedSharding(mesh, everywhere)
        self._split = jax.NamedSharding(mesh, split)

        def on_each_device(function: Any, *specs: jax.P) -> Any:
            return jax.jit(
                jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
            )

        self._encode = on_each_device(functools.partial(_encode, family.model), everywhere, split)
        answer = on_each_device(functools.partial(_answer, family), *[everywhere] * 2, *[split] * 3)
        self._answer = functools.partial(answer, tunable_values(family.config, "model."))

    @classmethod
    def for_evaluation(cls, family: Family) -> Self:
        """Returns a runner with the batch sizes of `config.eval`."""
        sizes = family.config.eval
        return cls(family, sizes.photos_per_device, sizes.queries_per_device)

    def place(self, weights: Weights) -> Weights:
        """Copies weights to the devices, for `run`."""
        return jax.device_put(weights, self._everywhere)

    def run(
        self, weights: Weights, requests: Sequence[loader.Request], workers: int = 0
    ) -> Iterator[Outputs]:
        """Answers the queries about each photo.

        Args:
            weights: The result of `place`.
            requests: Photos with their queries, which `family.prepare` must have seen.
            workers: The most processes that load photos. With 0, threads do.

        Yields:
            The outputs of one batch after another, in the order of the requests.
        """
        groups = [requests[i : i + self._size] for i in range(0, len(requests), self._size)]
        if len(groups) <= 1:  # There is nothing to load ahead.
            yield from (self.answer(weights, self.pack(group)) for group in groups)
            return
        pending: collections.deque[Any] = collections.deque()
        workers = min(workers, len(groups) // _BATCHES_PER_WORKER)
        with loader.stream(self.pack, groups, workers) as batches:
            for batch in batches:  # The devices work on one batch while the last is fetched.
                pending.append((batch, self.launch(weights, batch)))
                if len(pending) > 1:
                    yield _collect(*pending.popleft())
        yield _collect(*pending.pop())

    def answer(self, weights: Weights, batch: loader.PhotoBatch) -> Outputs:
        """Returns the outputs for one batch from `pack`."""
        return _collect(batch, self.launch(weights, batch))

    def launch(self, weights: Weights, batch: loader.PhotoBatch) -> list[Outputs]:
        """Starts the devices on a batch without waiting, and gives each round's padded outputs."""
        rounds = [
            ({name: x[i] for name, x in batch.query.items()}, index)
            for i, index in enumerate(batch.photo_index)
        ]
        try:
            features = self._encode(weights, jax.device_put(batch.photo, self._split))
            return [
                self._answer(weights, features, *jax.device_put(inputs, self._split))
                for inputs in rounds
            ]
        except (flax.errors.ScopeParamNotFoundError, flax.errors.ScopeParamShapeError) as error:
            raise InputError(
                "These weights were trained with another network than this code builds. Use the "
                f'commit that the workdir\'s config.json names under "code". {error}'
            ) from error


def query_logit(word_logits: ArrayLike) -> float:
    """Returns `counterfactual_logit` for one row of a runner's outputs."""
    weighed = np.extract(~np.isnan(word_logits), word_logits)
    return float(np.logaddexp.reduce(weighed) - np.log(len(weighed))) if len(weighed) else MASKED


def _encode(model: Any, weights: Weights, photo: dict[str, Array]) -> Any:
    return model.apply(
        nest(weights), {name: x[0] for name, x in photo.items()}, False, method="encode_photos"
    )


def _answer(
    family: Family,
    tunable: dict[str, Array],
    weights: Weights,
    features: Any,
    query: dict[str, Array],
    photo_index: Int[Array, "1 S"],
) -> Outputs:
    """Answers each slot as a batch entry of one photo and one query."""
    features = jax.tree.map(lambda x: x.at[photo_index[0]].get(mode="promise_in_bounds"), features)
    query = {name: x[0, :, None] for name, x in query.items()}
    model: Any = model_for(family, with_values(family.config, tunable))
    outputs = model.apply(nest(weights), features, query, False, method="answer")
    outputs = outputs._replace(
        word_logits=jnp.where(query["word_mask"], outputs.word_logits, jnp.nan),
        **dict.fromkeys(("fusion", "text", "streams", "proposals")),
    )
    return jax.tree.map(lambda x: x.swapaxes(0, 1), outputs)


def _collect(batch: loader.PhotoBatch, rounds: list[Outputs]) -> Outputs:
    positions = tuple(np.transpose(batch.positions))
    outputs = jax.tree.map(lambda *parts: np.stack(parts)[positions], *jax.device_get(rounds))

    def to_photos(boxes: np.ndarray) -> np.ndarray:
        return np.stack([frame.to_photo(x) for frame, x in zip(batch.frames, boxes, strict=True)])

    boxes, regions = jax.tree.map(to_photos, (outputs.boxes, outputs.regions))
    return outputs._replace(boxes=boxes, regions=regions)
