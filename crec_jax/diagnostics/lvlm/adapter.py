"""The binding module as an adapter in a frozen LVLM: its weights, its loss, and loading it.

Its workdir holds the module alone, and the config there names the LVLM.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from crec_jax.devices import compute_dtype
from crec_jax.diagnostics.lvlm.blip_host import BlipHost
from crec_jax.diagnostics.lvlm.host import Host, Upper
from crec_jax.diagnostics.lvlm.smolvlm_host import SmolVlmHost
from crec_jax.models import regularizers
from crec_jax.models.binding import Binding, Bound, Design, slot_maps
from crec_jax.models.outputs import DEVICE_AXIS
from crec_jax.pretrained import blip
from crec_jax.pretrained.hub import HubModel, Params
from crec_jax.pretrained.transformer import Adapter
from crec_jax.weights import Variables, Weights, flatten, nest
from crec_jax.workdir.run import PathLike, Workdir
from input_pipeline.errors import InputError


def load_host(checkpoint: HubModel, dtype: str, image_side: int = 0) -> Host:
    """Loads SmolVLM or BLIP-VQA.

    Args:
        checkpoint: The model's files.
        dtype: The type of matrix products, or "auto".
        image_side: The side of BLIP's images in pixels, or 0 for the model's own.

    Returns:
        The frozen model.

    Raises:
        InputError: It is another kind of model, or a SmolVLM with an image side.
    """
    if checkpoint.config.get("model_type") == blip.MODEL_TYPE:
        return BlipHost(checkpoint, compute_dtype(dtype), image_side)
    if image_side:
        raise InputError(f"The image side is {image_side}, but only BLIP's can be changed; use 0.")
    return SmolVlmHost(checkpoint, compute_dtype(dtype))


def load_base(config: ConfigDict, revision: str = "") -> Host:
    """Loads the frozen LVLM that a config names.

    Args:
        config: The run's config.
        revision: The revision that the module was trained in, or "" if there is none yet.

    Returns:
        The LVLM, in the config's compute type.

    Raises:
        InputError: It is missing, has changed since that revision, or lacks `lvlm.layer`.
    """
    lvlm = load_host(_pinned(config.lvlm.model, revision), config.dtype, config.lvlm.image_side)
    if (layer := config.lvlm.layer) >= (count := lvlm.num_layers):
        raise InputError(
            f"config.lvlm.layer is {layer}; {config.lvlm.model} has layers 0 to {count - 1}. "
            f"For its last layer but one, give --config.lvlm.layer={max(count - 2, 0)}."
        )
    return lvlm


def load_adapter(workdir: PathLike) -> tuple[str, Adapter]:
    """Loads a trained module.

    Args:
        workdir: A run of the `lvlm` family.

    Returns:
        The name or folder of its LVLM, and the module in the form that the LVLM takes.

    Raises:
        InputError: The workdir is damaged, or the LVLM has changed since training.
    """
    directory = Workdir.named(workdir)
    run, weights = directory.read_run(), directory.read_best().arrays
    config, base = run.config, run.config.lvlm.model
    if run.base_revision:
        base = str(_pinned(base, run.base_revision).folder)
    module, variables = _module(config), jax.device_put(nest(weights))
    change, slots = (jax.tree_util.Partial(x, variables) for x in _functions(module.design))
    return base, Adapter(change, config.lvlm.layer, slots if module.design.has_slots else None)


def random_weights(config: ConfigDict, batch: Any) -> Weights:
    """Initialises the module.

    Args:
        config: The run's config.
        batch: An example `PairBatch`, which gives the shapes.

    Returns:
        The module's weights, under their paths.
    """
    key, states = jax.random.key(config.seed, impl="rbg"), batch.states
    inputs = states.hidden[0, :1], _as_grid(states.visual[0, :1])
    return jax.device_get(flatten(jax.jit(_module(config).init)(key, *inputs)))


def check_same_module(config: ConfigDict, parent: ConfigDict) -> None:
    """Checks that a run can start from another's weights.

    Args:
        config: The new run's config.
        parent: The config of `init_from`.

    Raises:
        InputError: The module's design, its layer or the LVLM differs.
    """
    if parent.lvlm != config.lvlm or _module(parent) != _module(config):
        raise InputError(
            f"config.init_from names another module: {Design.of(parent.binding)} before layer "
            f"{parent.lvlm.layer} of {parent.lvlm.model}. Use those values."
        )


def make_loss_fn(lvlm: Host, config: ConfigDict) -> tuple[Callable, Params]:
    """Builds the module's loss, which runs the frozen layers above the module.

    Args:
        lvlm: The frozen LVLM.
        config: The run's config.

    Returns:
        The loss function for `make_train_step`, and its frozen inputs: those layers' weights.
    """
    upper, params = lvlm.upper(config.lvlm.layer)
    return functools.partial(_loss_fn, upper, lvlm.is_causal), params


def _loss_fn(
    upper: Upper,
    is_causal: bool,
    variables: Variables,
    batch: Any,
    key: Array,
    frozen: Params,
    config: ConfigDict,
) -> tuple[dict[str, Array], Variables]:
    """Adds the regularisers on each question's streams to the answers' cross-entropy."""
    states = batch.states
    update, streams = _bind(_module(config), variables, states.hidden, states.visual)
    logits = upper(frozen, states._replace(hidden=states.hidden + update), batch.answer)
    token_losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.answer)
    tokens = jax.lax.psum(batch.answer_mask.sum(), DEVICE_AXIS)
    loss = jnp.where(batch.answer_mask, token_losses, 0).sum() / tokens
    terms = {"loss": loss, "loss_answer": loss}
    if streams is not None:
        # In a causal model, only the last token has read the whole question.
        positions, last = jnp.arange(streams.shape[1]), states.last[:, None]
        is_used = positions == last if is_causal else positions <= last
        at_question = streams.mean(1, where=is_used[..., None, None])
        is_pair = jnp.ones_like(batch.edited, bool)
        penalty, parts = regularizers.pair_terms(
            at_question[::2], at_question[1::2], batch.edited, is_pair, config.binding
        )
        terms |= parts | {"loss": loss + penalty}
    return terms, {}


def _pinned(name: str, revision: str) -> HubModel:
    model = HubModel(name, revision or None)
    if revision and model.revision != revision:
        raise InputError(
            f"The weights in {name} have changed since the adapter was trained in them "
            f"({revision[:12]} then, {model.revision[:12]} now). Put those back, or train it anew."
        )
    return model


def _module(config: ConfigDict) -> Binding:
    design = Design.of(config.binding)
    assert design, "check_config refuses an LVLM without a module."
    return Binding(design)


def _as_grid(visual: Float[Array, "B N C"]) -> Float[Array, "B H W C"]:
    """Reshapes the last visual tokens to their square grid, which the image fills."""
    side = math.isqrt(visual.shape[1])
    return visual[:, -(side**2) :].reshape(len(visual), side, side, -1)


def _bind(module: Binding, variables: Variables, hidden: Array, visual: Array) -> Bound:
    return module.apply(variables, hidden, _as_grid(visual))  # type: ignore[return-value]


@functools.cache  # Adapters of one design share these, and so share their compiled programs.
def _functions(design: Design) -> tuple[Callable, Callable]:
    module = Binding(design)

    def change(variables: Variables, hidden: Array, visual: Array) -> Array:
        return _bind(module, variables, hidden, visual).update

    def slots(variables: Variables, visual: Array) -> Array:
        """The slots don't depend on the text, so a visual token stands in for it."""
        return slot_maps(module, variables, visual[:, :1], _as_grid(visual))

    return change, jax.jit(slots)
