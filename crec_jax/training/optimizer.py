"""The optimizers, and the release's schedule, which starts afresh in each stage."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from crec_jax.config import rate_multipliers
from crec_jax.training.packing import Packed, Shape
from crec_jax.weights import STACKED, Weights, in_one_head
from input_pipeline.errors import InputError

_ADAM_RMS = 0.2  # The usual size of Adam's steps, so that one learning rate serves Muon too.
_NARROWEST = 8  # Output layers are narrower than this, and stay with Adam, as embeddings do.


def _adam(config: ConfigDict, rate: Array) -> optax.GradientTransformation:
    """Biases and scales don't decay."""
    betas, decays = (config.beta1, config.beta2), functools.partial(jax.tree.map, _is_matrix)
    return optax.adamw(rate, *betas, config.epsilon, weight_decay=config.weight_decay, mask=decays)


def _muon(config: ConfigDict, rate: Array) -> optax.GradientTransformation:
    """Muon moves weak directions of the hidden layers as far as strong ones.

    Under Adam, a small model gives all its channels to the attributes that it learns first.
    """
    stacked = optax.contrib.MuonDimensionNumbers(1, 2)
    muon = optax.contrib.muon(
        rate,
        beta=config.beta1,
        eps=1e-12,
        weight_decay=config.weight_decay,
        muon_weight_dimension_numbers=functools.partial(jax.tree.map, lambda _: stacked),
        consistent_rms=_ADAM_RMS,
    )
    labels = functools.partial(jax.tree.map, lambda x: "muon" if x.ndim == 3 else "adam")
    return optax.partition({"muon": muon, "adam": _adam(config, rate)}, labels)


# `optimizer.name`, to any optax optimizer at this step's rate. A new one gets each weight under its
# own path and in its own shape; only these two are known to work on `_place`'s packed arrays.
OPTIMIZERS = {"adam": _adam, "muon": _muon}


def make_optimizer(config: ConfigDict, params: Packed, rate: Array) -> optax.GradientTransformation:
    """The transformation of `params.arrays`. Here and below, `config` is `config.optimizer`."""
    factors = {name: _multiplier(config, group[0][0]) for name, group in params.members}
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm),
        OPTIMIZERS[config.name](config, rate),
        optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, factors)),
    )


def pack_params(config: ConfigDict, params: Weights) -> Packed:
    """The trained weights, as the optimizer takes them."""
    if config.name not in OPTIMIZERS:
        choices = ", ".join(OPTIMIZERS)
        raise InputError(f"config.optimizer.name is {config.name!r}; choose from {choices}.")
    for part in rate_multipliers(config):
        if not any(_is_in(path, part) for path in params):
            parts = ", ".join(sorted({in_one_head(path).split("/")[1] for path in params}))
            raise InputError(
                f"config.optimizer.rate_multipliers names {part!r}, where no weight is trained. "
                f"The parts are {parts}."
            )
    return Packed.of(params, functools.partial(_place, config))


def _place(config: ConfigDict, path: str, shape: Shape) -> tuple[str, Shape]:
    """Muon's kernels of one shape are stacked, since it compiles a loop for each array."""
    if config.name not in ("adam", "muon"):
        return path, shape
    rate, shape = f"x{_multiplier(config, path)}", shape[path.startswith(STACKED) :]
    is_hidden = len(shape) in (2, 4) and shape[-1] >= _NARROWEST and not path.endswith("/embedding")
    if config.name == "muon" and is_hidden:
        rows, columns = math.prod(shape[:-1]), shape[-1]
        return f"{rows}x{columns}_{rate}", (-1, rows, columns)
    return (f"matrices_{rate}", (1, -1)) if len(shape) > 1 else (f"vectors_{rate}", (-1,))


def _multiplier(config: ConfigDict, path: str) -> float:
    """That of the innermost part that holds this weight. "*" is the whole model."""
    factors = rate_multipliers(config)
    return factors.get(max((p for p in factors if _is_in(path, p)), key=len, default=""), 1.0)


def _is_in(path: str, part: str) -> bool:
    return part == "*" or f"{in_one_head(path)}/".startswith(f"params/{part}/")


def _is_matrix(x: Array) -> bool:
    return x.ndim > 1


def learning_rate(
    config: ConfigDict, stage_steps: Sequence[int] | Int[Array, " 2"], step: Int[Array, ""]
) -> Float[Array, ""]:
    """The rate for the update that follows `step` finished ones."""
    is_second = step >= stage_steps[0]
    step = jnp.where(is_second, step - stage_steps[0], step)
    length = jnp.maximum(jnp.where(is_second, stage_steps[1], stage_steps[0]), 1)
    warmup = jnp.minimum((step + 1) / jnp.maximum(config.warmup * length, 1), 1)
    if config.schedule == "cosine":
        decay = (1 + jnp.cos(jnp.pi * step / length)) / 2
    else:
        decay = config.decay_factor ** (step >= jnp.asarray(config.decay_at) * length).sum()
    return config.learning_rate * warmup * decay


def ema_decay(limit: float, step: Int[Array, ""]) -> Float[Array, ""]:
    """Warmed up, so that the average forgets the random start."""
    return jnp.minimum(limit, (step + 1) / (step + 10))
