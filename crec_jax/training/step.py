"""The training step that every task shares, and the loss of a model that predicts boxes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from crec_jax.config import tunable_values, with_values
from crec_jax.devices import target
from crec_jax.models import losses, regularizers
from crec_jax.models.interface import Family, model_for
from crec_jax.models.outputs import DEVICE_AXIS, Outputs
from crec_jax.training.optimizer import ema_decay, learning_rate, make_optimizer
from crec_jax.training.packing import Packed
from crec_jax.training.state import TrainState
from crec_jax.weights import Variables, flatten, nest
from input_pipeline.loader import Batch

Scalars = dict[str, Float[Array, ""]]
# Maps (variables, batch, random key, frozen inputs, config) to the loss terms and the new BatchNorm
# statistics. Each term is this device's share of a mean over the global batch, and the one named
# "loss" is minimised. The config holds tracers in place of its `tunable_values`.
LossFn = Callable[[Variables, Any, Array, Any, ConfigDict], tuple[Scalars, Variables]]
TrainStep = Callable[[TrainState, Any, Any, Any], tuple[TrainState, Scalars]]

# Adam and Muon ignore a gradient's scale, so the word head learns as fast at this weight as at 1.
# The small weight keeps it out of the global gradient norm, by which every update is clipped.
_WORD_HEAD_WEIGHT = 1e-2


def make_train_step(
    loss_fn: LossFn, run_config: ConfigDict, *, devices: Sequence[Any] | None = None
) -> TrainStep:
    """Builds the data-parallel update for any model and loss.

    Args:
        loss_fn: The task's loss.
        run_config: The run's config, which gives the seed, the optimizer and the BatchNorm mode.
        devices: The devices to run on. The default is all of them.

    Returns:
        A function of `(state, batch, stage_steps, frozen_inputs)` that returns the next state and
        the scalars to log. `state` is replicated and donated. `batch` is this host's share, with a
        leading device axis. `stage_steps` holds the length of both stages. `frozen_inputs` is
        passed on to `loss_fn`; it holds arrays that no checkpoint stores, or is None.
    """

    def train_step(
        tunable: Scalars, state: TrainState, batch: Any, stage_steps: Array, frozen_inputs: Any
    ) -> tuple[TrainState, Scalars]:
        config = with_values(run_config, tunable)
        # Accelerators generate "rbg" natively, but on a CPU it is three times slower than Threefry.
        generator = "threefry2x32" if target().platform == "cpu" else "rbg"
        key = jax.random.fold_in(jax.random.key(config.seed, impl=generator), state.step)
        key = jax.random.fold_in(key, jax.lax.axis_index(DEVICE_AXIS))

        def objective(params: Packed) -> tuple[Array, tuple[Scalars, Packed]]:
            weights = state.frozen | params.named() | state.statistics.named()
            terms, changed = loss_fn(nest(weights), batch, key, frozen_inputs, config)
            return terms["loss"], (terms, state.statistics.holding(flatten(changed)))

        grads, (terms, statistics) = jax.grad(objective, has_aux=True)(state.params)
        # Each device's terms are already shares of the global mean, so they are summed.
        grads, terms = jax.lax.psum((grads, terms), DEVICE_AXIS)
        if config.train.batch_norm == "device":  # Each device has updated its own statistics.
            statistics = jax.lax.pmean(statistics, DEVICE_AXIS)
        rate = learning_rate(config.optimizer, stage_steps, state.step)
        norm = optax.tree.norm(grads)
        optimizer = make_optimizer(config.optimizer, state.params, rate)
        updates, opt_state = optimizer.update(grads.arrays, state.opt_state, state.params.arrays)
        params = state.params.replace(arrays=optax.apply_updates(state.params.arrays, updates))
        ema_rate = 1 - ema_decay(config.optimizer.ema_decay, state.step)
        update_ema = functools.partial(optax.incremental_update, step_size=ema_rate)
        diverges = (state.diverged_at == 0) & ~jnp.isfinite(terms["loss"] + norm)
        state = state._replace(
            step=state.step + 1,
            params=params,
            statistics=statistics,
            opt_state=opt_state,
            average_params=update_ema(params, state.average_params),
            average_statistics=update_ema(statistics, state.average_statistics),
            diverged_at=jnp.where(diverges, state.step + 1, state.diverged_at),
        )
        return state, terms | {"learning_rate": rate, "gradient_norm": norm}

    on_all_devices = jax.pmap(
        train_step,
        DEVICE_AXIS,
        in_axes=(None, None, 0, None, None),
        out_axes=None,
        donate_argnums=1,
        devices=devices,
    )
    return functools.partial(on_all_devices, tunable_values(run_config))


def box_loss_fn(family: Family) -> LossFn:
    """Builds the total loss (Eq. 9) of a model that predicts boxes.

    Args:
        family: The model, with its config.

    Returns:
        The loss function for `make_train_step`. It takes no frozen inputs.
    """

    def loss_fn(
        variables: Variables, batch: Any, key: Array, _: None, config: ConfigDict
    ) -> tuple[Scalars, Variables]:
        forward = functools.partial(
            model_for(family, config).apply,
            variables,
            batch,
            family.config.loss.contrastive_weight > 0,
            method=_forward,
            rngs={"dropout": key},
            mutable=["batch_stats"],
        )
        is_global = config.train.batch_norm == "global"
        (outputs, negatives), changed = forward() if is_global else on_this_device(forward)
        terms = _loss_terms(family, config.loss, batch, outputs, negatives)
        if outputs.streams is not None:
            penalty, parts = regularizers.query_terms(
                outputs.streams, batch.edit_type, config.binding
            )
            terms |= parts | {"loss": terms["loss"] + penalty}
        return terms, dict(changed)

    return loss_fn


def on_this_device(forward: Callable[[], Any]) -> Any:
    """Runs `forward` so that BatchNorm takes its statistics from this device alone.

    An axis of size 1 with the device axis's name hides the other devices from every collective.
    """
    return jax.vmap(forward, in_axes=None, out_axes=None, axis_size=1, axis_name=DEVICE_AXIS)()


def _forward(model: Any, batch: Batch, contrast: bool) -> tuple[Outputs, Array | None]:
    outputs = model.answer(model.encode_photos(batch.photo, True), batch.query, True)
    return outputs, model.embed_queries(batch.negative, True) if contrast else None


def _loss_terms(
    family: Family, config: ConfigDict, batch: Any, outputs: Outputs, negatives: Array | None
) -> Scalars:
    """Computes Eq. 9 and its terms, as this device's shares of means over the global batch."""

    def share(values: Array, mask: Bool[Array, "P Q"], counts: Array | float = 1.0) -> Array:
        total = jax.lax.psum(jnp.where(mask, counts, 0).sum(), DEVICE_AXIS)
        return jnp.where(mask, values, 0).sum() / jnp.maximum(jax.lax.stop_gradient(total), 1)

    sums, counts = family.localization_loss(outputs, batch.boxes, ~batch.is_counterfactual)
    labelled = (
        outputs.word_logits,
        batch.query["word_mask"],
        batch.attribute,
        batch.is_counterfactual,
    )
    terms = {
        "loss_box": share(sums, batch.is_real, counts),
        "loss_counterfactual": share(losses.counterfactual_loss(*labelled), batch.trains_match),
        "loss_word": share(losses.word_loss(*labelled), batch.trains_match),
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
    if outputs.blame_logits is not None:
        blame = losses.blame_loss(outputs.blame_logits, batch.query["word_mask"], batch.attribute)
        is_edited = batch.trains_match & batch.is_counterfactual & (batch.attribute >= 0)
        terms["loss_word_head"] = share(blame, is_edited)
        terms["loss"] += _WORD_HEAD_WEIGHT * terms["loss_word_head"]
    return terms
