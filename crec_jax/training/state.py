"""The training state: how it is created, placed on the devices, and stored."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Int
from ml_collections import ConfigDict

from crec_jax.models.interface import Family
from crec_jax.models.outputs import DEVICE_AXIS
from crec_jax.training.optimizer import make_optimizer, pack_params
from crec_jax.training.packing import Packed
from crec_jax.weights import Weights, flatten
from crec_jax.workdir import migrate
from input_pipeline.errors import InputError, some_of

_PACKED = ("params", "statistics", "average_params", "average_statistics")
# A run may add these parts to the weights of `init_from`, and any layer of its fusion.
_OPTIONAL_PARTS = ("binding", "blame", "evidence")


class TrainState(NamedTuple):
    """Frozen weights are kept apart, so that they have no gradient, optimizer state or EMA."""

    step: Int[Array, ""]  # The number of finished updates.
    diverged_at: Int[Array, ""]  # The first step with a non-finite loss or gradient, or 0.
    frozen: Weights
    params: Packed
    statistics: Packed  # BatchNorm's running means and variances.
    opt_state: optax.OptState
    average_params: Packed  # The exponential moving average (EMA) of `params`.
    average_statistics: Packed

    def averaged_weights(self) -> Weights:
        """Returns the EMA weights with the frozen ones. These are evaluated and kept as `best/`."""
        return self.frozen | self.average_params.named() | self.average_statistics.named()


def first_state(config: ConfigDict, weights: Weights, frozen: Sequence[str] = ()) -> TrainState:
    """Creates the state before the first step.

    Args:
        config: The run's config, which names the optimizer.
        weights: The initial weights and BatchNorm statistics.
        frozen: The paths of the submodules that don't train, such as "text/words".

    Returns:
        The state, whose EMA starts at the initial weights.

    Raises:
        InputError: The optimizer, or a part in its `rate_multipliers`, is unknown.
    """
    prefixes = tuple(f"{kind}/{path}/" for kind in ("params", "batch_stats") for path in frozen)
    fixed = {path: x for path, x in weights.items() if f"{path}/".startswith(prefixes)}
    changing = {path: x for path, x in weights.items() if path not in fixed}
    trained = {path: x for path, x in changing.items() if path.startswith("params/")}
    params, zero = pack_params(config.optimizer, trained), jax.device_put(np.int32(0))
    statistics = Packed.of({path: x for path, x in changing.items() if path not in trained})
    optimizer = make_optimizer(config.optimizer, params, config.optimizer.learning_rate)
    opt_state = jax.jit(optimizer.init)(params.arrays)
    return TrainState(zero, zero, fixed, params, statistics, opt_state, params, statistics)


def replicate(state: TrainState) -> TrainState:
    """Copies a state to every device, sharded as the step returns it, so that it compiles once."""
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), DEVICE_AXIS), jax.P())
    return jax.device_put(
        jax.tree.map(np.array, state), everywhere
    )  # The step donates these copies.


def state_to_arrays(state: TrainState) -> dict[str, Any]:
    """Unpacks a state for a checkpoint: each field that isn't empty, with its arrays by path."""
    parts = {name: getattr(state, name).named() for name in _PACKED}
    parts["frozen"] = state.frozen
    parts["opt_state"] = {_key(path): x for path, x in jax.tree.leaves_with_path(state.opt_state)}
    counters = {"step": state.step, "diverged_at": state.diverged_at}
    return counters | {name: part for name, part in parts.items() if part}


def state_from_arrays(config: ConfigDict, arrays: dict[str, Any]) -> TrainState:
    """Inverts `state_to_arrays`.

    Args:
        config: The run's config, which decides how the weights are packed.
        arrays: The arrays of a checkpoint of any format.

    Returns:
        The state at that checkpoint.
    """
    state = first_state(config, arrays["params"] | arrays.get("statistics", {}))
    if "first_moment" in arrays:
        opt_state = migrate.optimizer_state_of_format_1(
            arrays, state.opt_state, lambda moments: state.params.holding(moments).arrays
        )
    else:
        stored = arrays.get("opt_state", {})
        opt_state = jax.tree.map_with_path(lambda path, _: stored[_key(path)], state.opt_state)
    packed = {name: getattr(state, name).holding(arrays.get(name, {})) for name in _PACKED}
    rest = {name: arrays.get(name, {}) for name in ("step", "diverged_at", "frozen")}
    return TrainState(opt_state=opt_state, **packed, **rest)


def _key(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def random_weights(family: Family, photo: Any, query: Any, seed: int) -> Weights:
    """Initialises a model at random.

    Args:
        family: The model.
        photo: The arrays of P example photos, of which only the shapes matter.
        query: The arrays of P x Q example queries.
        seed: The random seed.

    Returns:
        Every weight and BatchNorm statistic, under its path.
    """

    def run(model: Any) -> None:
        model.answer(model.encode_photos(photo, False), query, False)
        model.embed_queries(query, False)

    return flatten(family.model.init(jax.random.key(seed, impl="rbg"), method=run))


def initial_weights(
    family: Family, photo: Any, query: Any, seed: int, inherited: Weights | None = None
) -> Weights:
    """Creates a new run's weights, from those of an earlier run where there are any.

    Args:
        family: The model.
        photo: The arrays of P example photos, of which only the shapes matter.
        query: The arrays of P x Q example queries.
        seed: The seed of the weights that aren't inherited.
        inherited: The weights of `init_from`. They may lack new words and optional parts.

    Returns:
        Every weight and BatchNorm statistic, under its path.

    Raises:
        InputError: The inherited weights belong to another architecture.
    """
    initialize = functools.partial(random_weights, family, photo, query)
    if inherited is not None:
        shapes = jax.eval_shape(initialize, seed)
        _check_fit(inherited, shapes)
        if all(
            path in inherited and inherited[path].shape == x.shape for path, x in shapes.items()
        ):
            return inherited
    # This program runs once, so optimising it would only waste time.
    once = jax.jit(initialize, compiler_options={"xla_backend_optimization_level": 0})
    weights = jax.tree.map(np.array, once(seed))
    for path, x in (inherited or {}).items():
        weights[path][tuple(map(slice, x.shape))] = x
    return weights


def _check_fit(inherited: Weights, shapes: Weights) -> None:
    """Refuses any difference but new rows in an embedding table, and added optional parts."""
    in_fusion = {"/".join(x.split("/")[1:3]) for x in shapes if x.startswith("params/daf/")}
    added = tuple(
        f"{kind}/{part}/"
        for part in (*_OPTIONAL_PARTS, *in_fusion)
        if not any(f"{path}/".startswith(f"params/{part}/") for path in inherited)
        for kind in ("params", "batch_stats")
    )

    def fits(path: str) -> bool:
        if f"{path}/".startswith(added):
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
