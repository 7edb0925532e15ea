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
from crec_jax.diagnostics.lvlm.inputs import some_layers
from crec_jax.models import regularizers
from crec_jax.models.binding import Binding, Bound, Design, slot_maps
from crec_jax.models.outputs import DEVICE_AXIS
from crec_jax.pretrained import llama
from crec_jax.pretrained.hub import HubModel, Params
from crec_jax.pretrained.smolvlm import Adapter, SmolVlm
from crec_jax.weights import Variables, Weights, flatten, nest
from crec_jax.workdir.run import PathLike, Workdir
from input_pipeline.errors import InputError


def load_base(config: ConfigDict, revision: str = "") -> SmolVlm:
    """Loads the frozen LVLM that a config names.

    Args:
        config: The run's config.
        revision: The revision that the module was trained in, or "" if there is none yet.

    Returns:
        The LVLM, in the config's compute type.

    Raises:
        InputError: It is missing, has changed since that revision, or lacks `lvlm.layer`.
    """
    lvlm = SmolVlm(_pinned(config.lvlm.model, revision), compute_dtype(config.dtype))
    if (layer := config.lvlm.layer) >= (count := lvlm.decoder.num_layers):
        raise InputError(
            f"config.lvlm.layer is {layer}; {config.lvlm.model} has layers 0 to {count - 1}."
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
    bound = jax.tree_util.Partial(functools.partial(_change, module), variables)
    slots = jax.jit(functools.partial(_slots, module, variables))
    return base, Adapter(bound, config.lvlm.layer, slots if module.design.has_slots else None)


def random_weights(config: ConfigDict, batch: Any) -> Weights:
    """Initialises the module.

    Args:
        config: The run's config.
        batch: An example `PairBatch`, which gives the shapes.

    Returns:
        The module's weights, under their paths.
    """
    key, visual = jax.random.key(config.seed, impl="rbg"), _as_grid(batch.visual[0, 0])
    return jax.device_get(flatten(jax.jit(_module(config).init)(key, batch.hidden[0, 0], visual)))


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


def make_loss_fn(lvlm: SmolVlm, config: ConfigDict) -> tuple[Callable, Params]:
    """Builds the module's loss, which runs the frozen decoder layers above the module.

    Args:
        lvlm: The frozen LVLM.
        config: The run's config.

    Returns:
        The loss function for `make_train_step`, and its frozen inputs: those layers' weights.
    """
    decoder, params = some_layers(lvlm, slice(config.lvlm.layer, None))
    del params["embeddings"]
    return functools.partial(_loss_fn, decoder), params


def _loss_fn(
    decoder: llama.Decoder,
    variables: Variables,
    batch: Any,
    key: Array,
    frozen: Params,
    config: ConfigDict,
) -> tuple[dict[str, Array], Variables]:
    """Adds the regularisers, at each question's last token, to the answers' cross-entropy."""
    sides = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch._replace(edited=None))
    update, streams = _bind(_module(config), variables, sides.hidden, sides.visual)
    keys, values = sides.keys.swapaxes(0, 1), sides.values.swapaxes(0, 1)
    past = llama.Past(keys, values, jnp.ones(keys.shape[1:3], bool))
    hidden, _ = decoder.run(frozen, sides.hidden + update, past)

    positions = sides.start[:, None] + jnp.arange(sides.answer.shape[1])
    logits = decoder.logits(
        frozen, jnp.take_along_axis(hidden, positions[..., None], 1, mode="clip")
    )
    token_losses = optax.softmax_cross_entropy_with_integer_labels(logits, sides.answer)
    tokens = jax.lax.psum(sides.answer_mask.sum(), DEVICE_AXIS)
    loss = jnp.where(sides.answer_mask, token_losses, 0).sum() / tokens
    terms = {"loss": loss, "loss_answer": loss}
    if streams is not None:
        at_question = streams[jnp.arange(len(streams)), sides.start]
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
    """Reshapes the visual tokens to their square grid. The image fills it, so none is padding."""
    side = math.isqrt(visual.shape[1])
    return visual.reshape(len(visual), side, side, -1)


def _bind(module: Binding, variables: Variables, hidden: Array, visual: Array) -> Bound:
    return module.apply(variables, hidden, _as_grid(visual))  # type: ignore[return-value]


def _change(module: Binding, variables: Variables, hidden: Array, visual: Array) -> Array:
    return _bind(module, variables, hidden, visual).update


def _slots(module: Binding, variables: Variables, visual: Array) -> Array:
    """Computes the slots' maps. They don't depend on the text, so a visual token stands in."""
    return slot_maps(module, variables, visual[:, :1], _as_grid(visual))
