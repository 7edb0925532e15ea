"""The pmapped training step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from crec_jax.families.protocol import Family
from crec_jax.models import losses, regularizers
from crec_jax.models.outputs import DEVICE_AXIS, Outputs
from crec_jax.training.optimizer import ema_decay, learning_rate, update
from crec_jax.training.packing import Packed, pack, unpack
from crec_jax.training.state import TrainState
from crec_jax.weights import Variables, flatten, nest
from input_pipeline.loader import Batch

Scalars = dict[str, Float[Array, ""]]
TrainStep = Callable[[Any, Batch, Any], tuple[Any, Scalars]]
# From weights, a batch and a key: this device's shares of the losses, and new statistics.
Measure = Callable[[Variables, Any, Array], tuple[Scalars, Variables]]


def make_train_step(family: Family, config: ConfigDict, like: TrainState) -> TrainStep:
    """The step takes the state, this host's batch (devices first), and the stages' lengths.

    The state is `pack_state(like)` at first. It is replicated, has no device axis, and is donated.
    """

    def measure(variables: Variables, batch: Any, key: Array) -> tuple[Scalars, Variables]:
        (outputs, negatives), changed = family.model.apply(
            variables,
            batch,
            config.loss.contrastive_weight > 0,
            method=_forward,
            rngs={"dropout": key},
            mutable=["batch_stats"],
        )
        terms = _loss_terms(family, config.loss, batch, outputs, negatives)
        if outputs.streams is not None:
            penalty, parts = regularizers.query_terms(
                outputs.streams, batch.edit_type, config.binding
            )
            terms |= parts | {"loss": terms["loss"] + penalty}
        return terms, dict(changed)

    def step(state: Any, batch: Batch, stage_steps: Array) -> tuple[Any, Scalars]:
        return take_step(measure, config, like, state, batch, stage_steps)

    return jax.pmap(step, DEVICE_AXIS, in_axes=(None, 0, None), out_axes=None, donate_argnums=0)


def take_step(
    measure: Measure,
    config: ConfigDict,
    like: TrainState,
    state: Any,
    batch: Any,
    stage_steps: Array,
) -> tuple[Any, Scalars]:
    """One device's part in an update, whatever the model and its losses."""
    key = jax.random.fold_in(jax.random.key(config.seed, impl="rbg"), state.step)
    key = jax.random.fold_in(key, jax.lax.axis_index(DEVICE_AXIS))

    def objective(params: Packed) -> tuple[Array, tuple[Scalars, Packed]]:
        weights = unpack(params, like.params, jnp) | unpack(state.statistics, like.statistics, jnp)
        terms, changed = measure(nest(state.frozen | weights), batch, key)
        statistics = {path: x for path, x in flatten(changed).items() if path in like.statistics}
        return terms["loss"], (terms, pack(statistics, jnp))

    grads, (terms, statistics) = jax.grad(objective, has_aux=True)(state.params)
    # Each device's terms are already shares of the global mean, so they add up.
    grads, terms = jax.lax.psum((grads, terms), DEVICE_AXIS)
    rate, norm = (
        learning_rate(config.optimizer, stage_steps, state.step),
        optax.tree.norm(grads),
    )
    state = update(config.optimizer, state, grads, rate, like.params)
    share = 1 - ema_decay(config.optimizer.ema_decay, state.step)
    diverges = (state.diverged_at == 0) & ~jnp.isfinite(terms["loss"] + norm)
    state = state._replace(
        step=state.step + 1,
        statistics=statistics,
        average_params=optax.incremental_update(state.params, state.average_params, share),
        average_statistics=optax.incremental_update(statistics, state.average_statistics, share),
        diverged_at=jnp.where(diverges, state.step + 1, state.diverged_at),
    )
    return state, terms | {"learning_rate": rate, "gradient_norm": norm}


def _forward(model: Any, batch: Batch, contrast: bool) -> tuple[Outputs, Array | None]:
    outputs = model.answer(model.encode_photos(batch.photo, True), batch.query, True)
    return outputs, model.embed_queries(batch.negative, True) if contrast else None


def _loss_terms(
    family: Family, config: ConfigDict, batch: Any, outputs: Outputs, negatives: Array | None
) -> Scalars:
    """Eq. 9 and its terms: this device's shares of their means over the global batch."""

    def share(values: Array, mask: Bool[Array, "P Q"], counts: Array | float = 1.0) -> Array:
        total = jax.lax.psum(jnp.where(mask, counts, 0).sum(), DEVICE_AXIS)
        return jnp.where(mask, values, 0).sum() / jnp.maximum(jax.lax.stop_gradient(total), 1)

    sums, counts = family.localization_loss(outputs, batch.box, ~batch.is_counterfactual)
    labelled = (
        outputs.word_logits,
        batch.query["word_mask"],
        batch.attribute,
        batch.is_counterfactual,
    )
    terms = {
        "loss_box": share(sums, batch.is_real, counts),
        "loss_counterfactual": share(losses.counterfactual_loss(*labelled), batch.is_judged),
        "loss_word": share(losses.word_loss(*labelled), batch.is_judged),
        "loss_contrastive": jnp.zeros(()),
    }
    if negatives is not None:
        contrast = losses.contrastive_loss(
            outputs.fusion, outputs.text, negatives, batch.negative_mask, config.temperature
        )
        terms["loss_contrastive"] = share(contrast, batch.negative_mask.any(-1))
    terms["loss"] = (
        terms["loss_box"]
        + config.counterfactual_weight * terms["loss_counterfactual"]
        + config.contrastive_weight * terms["loss_contrastive"]
        + config.word_weight * terms["loss_word"]
    )
    return terms
