"""Everything that a training step changes."""

from typing import Any, NamedTuple

import jax
import numpy as np

from crec_jax.families.protocol import Family
from crec_jax.weights import Weights, flatten
from input_pipeline.errors import InputError, some_of


class TrainState(NamedTuple):
    """Frozen weights stay apart, so that they have no gradient, optimizer state or average."""

    step: Any  # Finished updates.
    diverged_at: Any  # The first step with a non-finite loss or gradient, or 0.
    frozen: Weights
    params: Weights
    statistics: Weights  # BatchNorm's.
    first_moment: Weights  # Adam's.
    second_moment: Weights
    average_params: Weights  # The EMA.
    average_statistics: Weights

    def averaged_weights(self) -> Weights:
        """The weights that are evaluated, and kept as `best/`."""
        return self.frozen | self.average_params | self.average_statistics


WEIGHT_FIELDS = TrainState._fields[2:]


def state_to_arrays(state: TrainState) -> dict[str, Any]:
    """What a checkpoint stores: the fields by name, without the empty ones."""
    return {name: x for name, x in state._asdict().items() if name not in WEIGHT_FIELDS or x}


def state_from_arrays(arrays: dict[str, Any]) -> TrainState:
    """The inverse of `state_to_arrays`."""
    return TrainState(**{name: {} for name in WEIGHT_FIELDS} | arrays)


def initial_weights(
    family: Family, photo: Any, query: Any, seed: int, inherited: Weights | None = None
) -> Weights:
    """Random weights for inputs like these P photos and P x Q queries, or else `inherited` ones."""

    def run(model: Any) -> None:
        model.answer(model.encode_photos(photo, False), query, False)
        model.embed_queries(query, False)

    def initialize(seed: int) -> Weights:
        return flatten(family.model.init(jax.random.key(seed, impl="rbg"), method=run))

    if inherited is not None:
        shapes = jax.eval_shape(initialize, seed)
        _check_fit(inherited, shapes)
        if all(
            path in inherited and inherited[path].shape == x.shape for path, x in shapes.items()
        ):
            return inherited
    # It runs once, so optimising it would only waste time.
    once = jax.jit(initialize, compiler_options={"xla_backend_optimization_level": 0})
    weights = jax.tree.map(np.array, once(seed))
    for path, x in (inherited or {}).items():
        weights[path][tuple(map(slice, x.shape))] = x
    return weights


def _check_fit(inherited: Weights, shapes: Weights) -> None:
    """Only an embedding table may differ, by having rows for new words. Binding may be added."""
    adds_binding = not any(path.startswith("params/binding/") for path in inherited)

    def fits(path: str) -> bool:
        if adds_binding and path.startswith("params/binding/"):
            return True
        if path not in inherited or path not in shapes:
            return False
        start = int(path.endswith("/embedding"))
        return inherited[path].shape[start:] == shapes[path].shape[start:]

    if wrong := [path for path in sorted(inherited | shapes) if not fits(path)]:
        raise InputError(
            f"config.init_from names another architecture: {len(wrong)} weights are missing, extra "
            f"or of another shape ({some_of(wrong)}). "
            "Use the preset and model keys it was trained with."
        )


def initial_state(family: Family, weights: Weights) -> TrainState:
    """The state before the first step, as NumPy arrays."""
    prefixes = tuple(
        f"{kind}/{path}/" for kind in ("params", "batch_stats") for path in family.frozen
    )
    frozen = {path: x for path, x in weights.items() if f"{path}/".startswith(prefixes)}
    changing = {path: x for path, x in weights.items() if path not in frozen}
    params = {path: x for path, x in changing.items() if path.startswith("params/")}
    statistics = {path: x for path, x in changing.items() if path not in params}
    zeros, zero = jax.tree.map(np.zeros_like, params), np.zeros((), np.int32)
    return TrainState(zero, zero, frozen, params, statistics, zeros, zeros, params, statistics)
