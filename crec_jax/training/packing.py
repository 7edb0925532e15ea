"""On the devices, each set of weights lives in two long vectors.

The optimizer, the average and the all-reduce then take a few kernels instead of several for each
weight, which halves the compile time and the cost of a dispatch. Checkpoints hold named arrays.
"""

import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from crec_jax.training.state import WEIGHT_FIELDS, TrainState
from crec_jax.weights import Weights

_PACKED_FIELDS = [name for name in WEIGHT_FIELDS if name != "frozen"]


class Packed(NamedTuple):
    """Matrices are apart from biases and scales, since weight decay applies to them alone."""

    matrices: Float[Array, " m"]
    vectors: Float[Array, " v"]


def pack(weights: Weights, xp: ModuleType) -> Packed:
    """Flattens weights, with `numpy` or `jax.numpy` as `xp`."""
    empty = xp.zeros(0, np.float32)
    return Packed(
        *(
            xp.concatenate([empty, *(weights[path].ravel() for path in paths)])
            for paths in _order(weights)
        )
    )


def unpack(packed: Packed, like: Weights, xp: ModuleType) -> Weights:
    """The inverse of `pack`. `like` gives the names and shapes."""
    weights = {}
    for vector, paths in zip(packed, _order(like), strict=True):
        ends = np.cumsum([math.prod(like[path].shape) for path in paths], dtype=int)
        for path, part in zip(paths, xp.split(vector, ends[:-1].tolist()), strict=False):
            weights[path] = part.reshape(like[path].shape)
    return weights


def pack_state(state: TrainState) -> Any:
    """The form that the step takes and returns. Frozen weights stay as they are."""
    packed: dict[str, Any] = {name: pack(getattr(state, name), np) for name in _PACKED_FIELDS}
    return state._replace(**packed)


def unpack_state(packed: Any, like: TrainState) -> TrainState:
    """Fetches the step's state from the devices, as named NumPy arrays."""
    # Copies: on a CPU, a view would keep the next step from reusing the buffer.
    host = jax.tree.map(np.array, packed._replace(frozen={}))
    named = {name: unpack(getattr(host, name), getattr(like, name), np) for name in _PACKED_FIELDS}
    return host._replace(frozen=like.frozen, **named)


def _order(weights: Weights) -> tuple[list[str], list[str]]:
    paths = sorted(weights)
    return [p for p in paths if weights[p].ndim > 1], [p for p in paths if weights[p].ndim <= 1]
