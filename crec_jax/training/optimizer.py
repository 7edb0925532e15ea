"""Adam or Muon, with the release's schedule, which starts afresh in each stage."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from crec_jax.training.muon import muon_steps
from crec_jax.training.packing import Packed, pack, unpack
from crec_jax.weights import Weights


def learning_rate(
    config: ConfigDict, stage_steps: Sequence[int] | Int[Array, " 2"], step: Int[Array, ""]
) -> Float[Array, ""]:
    """The rate for the update that follows `step` finished ones. `config` is `config.optimizer`."""
    is_second = step >= stage_steps[0]
    step = jnp.where(is_second, step - stage_steps[0], step)
    length = jnp.maximum(jnp.where(is_second, stage_steps[1], stage_steps[0]), 1)
    warmup = jnp.minimum((step + 1) / jnp.maximum(config.warmup * length, 1), 1)
    if config.schedule == "cosine":
        decay = (1 + jnp.cos(jnp.pi * step / length)) / 2
    else:
        decay = config.decay_factor ** (step >= jnp.asarray(config.decay_at) * length).sum()
    return config.learning_rate * warmup * decay


def update(
    config: ConfigDict, state: Any, grads: Packed, rate: Float[Array, ""], like: Weights
) -> Any:
    """Clips the gradient and takes a step on a packed `TrainState`, whose params are as `like`."""
    grads, _ = optax.clip_by_global_norm(config.clip_norm).update(grads, optax.EmptyState())
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    moments = optax.ScaleByAdamState(state.step, state.first_moment, state.second_moment)
    direction, moments = adam.update(grads, moments)
    if config.name == "muon":
        nesterov = optax.incremental_update(grads, moments.mu, 1 - config.beta1)
        steps = unpack(direction, like, jnp) | muon_steps(unpack(nesterov, like, jnp))
        direction = pack(steps, jnp)
    direction = direction._replace(
        matrices=direction.matrices + config.weight_decay * state.params.matrices
    )
    params = optax.tree.add_scale(state.params, -rate, direction)
    return state._replace(params=params, first_moment=moments.mu, second_moment=moments.nu)


def ema_decay(limit: float, step: Int[Array, ""]) -> Float[Array, ""]:
    """Warmed up, so that the average forgets the random start."""
    return jnp.minimum(limit, (step + 1) / (step + 10))
