"""Muon's step for hidden layers: the momentum, with its singular values brought near 1.

Under Adam, a small model gives all its channels to the attributes that it learns first, and may
never pick up the rest. This step moves weak directions as far as strong ones.
"""

import collections

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from crec_jax.weights import Weights

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Jordan et al., 2024.
_ITERATIONS = 5
_ADAM_RMS = 0.2  # The usual size of Adam's steps, so that one learning rate serves both.
_NARROWEST = 8  # Output layers are narrower than this, and stay with Adam, as embeddings do.


def muon_steps(momentum: Weights) -> Weights:
    """Steps for the hidden layers' kernels alone.

    Optax's Muon compiles a loop for each kernel; here kernels of one shape share theirs.
    """
    groups = collections.defaultdict(list)
    for path, x in sorted(momentum.items()):
        if x.ndim in (2, 4) and x.shape[-1] >= _NARROWEST and not path.endswith("/embedding"):
            groups[x.size // x.shape[-1], x.shape[-1]].append(path)
    steps: Weights = {}
    for shape, paths in groups.items():
        stacked = jnp.stack([momentum[path].reshape(shape) for path in paths])
        scaled = _ADAM_RMS * max(shape) ** 0.5 * _orthogonalize(stacked)
        steps |= {path: scaled[i].reshape(momentum[path].shape) for i, path in enumerate(paths)}
    return steps


def _orthogonalize(x: Float[Array, "B m n"]) -> Float[Array, "B m n"]:
    if x.shape[1] > x.shape[2]:
        return _orthogonalize(x.mT).mT
    a, b, c = _NEWTON_SCHULZ

    def iterate(_: int, x: Array) -> Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * gram @ gram) @ x

    norm = jnp.linalg.norm(x, axis=(1, 2), keepdims=True)
    return jax.lax.fori_loop(0, _ITERATIONS, iterate, x / (norm + 1e-12))
