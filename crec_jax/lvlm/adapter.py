"""Trains the binding module inside a frozen LVLM, with C-REC's update, loop and workdir.

The workdir holds the module alone, and its config names the LVLM.
"""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from crec_jax.devices import compute_dtype
from crec_jax.diagnostics.edited import unedited
from crec_jax.diagnostics.suite import Pair, read_suite
from crec_jax.inference.workdir import PathLike, Run, Workdir
from crec_jax.lvlm.inputs import PairBatches, some_layers
from crec_jax.models import regularizers
from crec_jax.models.binding import Binding, Bound, Design
from crec_jax.models.outputs import DEVICE_AXIS
from crec_jax.pretrained import llama
from crec_jax.pretrained.hub import Checkpoint, Params
from crec_jax.pretrained.smolvlm import Adapter, SmolVlm
from crec_jax.storage.cache import content_key
from crec_jax.storage.checkpoints import Checkpoints
from crec_jax.training import plan
from crec_jax.training.loop import run_steps
from crec_jax.training.state import TrainState, state_from_arrays
from crec_jax.training.step import Scalars, TrainStep, take_step
from crec_jax.weights import Variables, Weights, flatten, nest
from input_pipeline.dataset import portable_key
from input_pipeline.errors import InputError
from input_pipeline.loader import Layout

logger = logging.getLogger(__name__)


def train_adapter(config: ConfigDict, workdir: PathLike) -> None:
    """Trains or resumes the module on the suites in `config.data.annotations`."""
    directory, layout = Workdir(workdir), _layout(config)
    if stored := plan.run_to_resume(directory):
        plan.check_same_config(config, stored.config, directory)
    pairs = _read_pairs(config)
    epochs = sum(config.train.epochs)
    lengths = (0, config.train.num_steps or math.ceil(epochs * len(pairs) / layout.photos))
    run, state, inherited = Run(config, lengths, _fingerprint(pairs)), None, None
    if stored:
        plan.check_same_data(stored, run.data_fingerprint, directory)
        state = state_from_arrays(plan.newest_checkpoint(directory).arrays)
        run = run._replace(stage_steps=plan.extended(lengths, stored.stage_steps, int(state.step)))
    elif config.init_from:
        inherited = _inherit(config)
    start = int(state.step) if state else 0
    plan.check_hosts_agree(run, start, directory)

    if start < sum(run.stage_steps):
        lvlm = SmolVlm(Checkpoint(config.lvlm.model), compute_dtype(config.dtype))
        if (layer := config.lvlm.layer) >= (count := lvlm.decoder.num_layers):
            raise InputError(
                f"config.lvlm.layer is {layer}; {config.lvlm.model} has layers 0 to {count - 1}."
            )
        batches = PairBatches(lvlm, layer, pairs, layout, config.seed)
        state = state or _first_state(config, batches(0), inherited)
        if jax.process_index() == 0:
            directory.remove_partial_files()
            if not stored:
                directory.write_training_photos(_photos_seen(config, pairs))
            directory.write_run(run)
        weights = sum(x.size for x in state.params.values())
        logger.info("Training %s weights on %s pairs.", f"{weights:,}", f"{len(pairs):,}")
        run_steps(run, directory, state, batches, make_adapter_step(lvlm, config, state))
    logger.info("Finished. Measure it with `diagnose --model=%s`.", workdir)


def load_adapter(workdir: PathLike) -> tuple[str, Adapter]:
    """The name of a workdir's LVLM, and the trained module as that model takes it."""
    config, weights = _read_workdir(workdir)
    return config.lvlm.model, as_adapter(config, weights)


def as_adapter(config: ConfigDict, weights: Weights) -> Adapter:
    """The module with these weights, in its place."""
    change = functools.partial(_change, _module(config))
    return Adapter(jax.tree_util.Partial(change, jax.device_put(nest(weights))), config.lvlm.layer)


def make_adapter_step(lvlm: SmolVlm, config: ConfigDict, like: TrainState) -> TrainStep:
    """As `make_train_step`. The frozen layers are an argument, so no checkpoint holds them."""
    decoder, params = some_layers(lvlm, slice(config.lvlm.layer, None))
    del params["embeddings"]

    def step(frozen: Params, state: Any, batch: Any, stage_steps: Array) -> tuple[Any, Scalars]:
        measure = functools.partial(_measure, config, decoder, frozen)
        return take_step(measure, config, like, state, batch, stage_steps)

    axes = (None, None, 0, None)
    return functools.partial(
        jax.pmap(step, DEVICE_AXIS, in_axes=axes, out_axes=None, donate_argnums=1), params
    )


def _measure(
    config: ConfigDict,
    decoder: llama.Decoder,
    frozen: Params,
    variables: Variables,
    batch: Any,
    key: Array,
) -> tuple[Scalars, Variables]:
    """Cross-entropy on the answers' tokens, and the regularisers at the questions' last tokens."""
    sides = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch._replace(edited=None))
    update, streams = _bind(_module(config), variables, sides.hidden, sides.visual)
    keys, values = sides.keys.swapaxes(0, 1), sides.values.swapaxes(0, 1)
    past = llama.Past(keys, values, jnp.ones(keys.shape[1:3], bool))
    hidden, _ = decoder.run(frozen, sides.hidden + update, past)

    places = sides.start[:, None] + jnp.arange(sides.answer.shape[1])
    logits = decoder.logits(frozen, jnp.take_along_axis(hidden, places[..., None], 1, mode="clip"))
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits, sides.answer)
    tokens = jax.lax.psum(sides.answer_mask.sum(), DEVICE_AXIS)
    loss = jnp.where(sides.answer_mask, surprise, 0).sum() / tokens
    terms = {"loss": loss, "loss_answer": loss}
    if streams is not None:
        asked = streams[jnp.arange(len(streams)), sides.start]
        is_pair = jnp.ones_like(batch.edited, bool)
        penalty, parts = regularizers.pair_terms(
            asked[::2], asked[1::2], batch.edited, is_pair, config.binding
        )
        terms |= parts | {"loss": loss + penalty}
    return terms, {}


def _module(config: ConfigDict) -> Binding:
    design = Design.of(config.binding)
    assert design, "check_config refuses an LVLM without a module."
    return Binding(design)


def _as_grid(visual: Float[Array, "B N C"]) -> Float[Array, "B H W C"]:
    """The image is stretched over a square of tokens, so none of them is padding."""
    side = math.isqrt(visual.shape[1])
    return visual.reshape(len(visual), side, side, -1)


def _bind(module: Binding, variables: Variables, hidden: Array, visual: Array) -> Bound:
    return module.apply(variables, hidden, _as_grid(visual))  # type: ignore[return-value]


def _change(module: Binding, variables: Variables, hidden: Array, visual: Array) -> Array:
    return _bind(module, variables, hidden, visual).update


def _layout(config: ConfigDict) -> Layout:
    if (count := config.train.queries_per_photo) != 2:
        raise InputError(
            f"config.train.queries_per_photo is {count}; an LVLM trains on pairs, so it must be 2."
        )
    return plan.batch_layout(config)


def _read_pairs(config: ConfigDict) -> list[Pair]:
    if not config.data.annotations:
        raise InputError("An LVLM trains on a suite from `pairs`: give it as --annotations FILE.")
    images = config.data.images or None
    return [pair for path in config.data.annotations for pair in read_suite(path, images)]


def _fingerprint(pairs: Sequence[Pair]) -> str:
    content = [
        (pair.factor, portable_key(side.photo), side.prompt, side.sentence or side.answer)
        for pair in pairs
        for side in pair.sides
    ]
    return content_key(repr(content).encode())[:16]


def _photos_seen(config: ConfigDict, pairs: Sequence[Pair]) -> set[str]:
    """Lets `diagnose` warn of pairs that the module was trained on, here or in `init_from`."""
    earlier = Workdir.named(config.init_from).read_training_photos() if config.init_from else None
    photos = {portable_key(unedited(side.photo)) for pair in pairs for side in pair.sides}
    return photos | (earlier or set())


def _first_state(config: ConfigDict, batch: Any, inherited: Weights | None) -> TrainState:
    def initialize(seed: int) -> Weights:
        inputs = batch.hidden[0, 0], _as_grid(batch.visual[0, 0])
        return flatten(_module(config).init(jax.random.key(seed, impl="rbg"), *inputs))

    params = inherited or jax.tree.map(np.array, jax.jit(initialize)(config.seed))
    zeros, zero = jax.tree.map(np.zeros_like, params), np.zeros((), np.int32)
    return TrainState(zero, zero, {}, params, {}, zeros, zeros, params, {})


def _inherit(config: ConfigDict) -> Weights:
    parent, weights = _read_workdir(config.init_from)
    if parent.lvlm != config.lvlm or _module(parent) != _module(config):
        raise InputError(
            f"config.init_from names another module: {Design.of(parent.binding)} before layer "
            f"{parent.lvlm.layer} of {parent.lvlm.model}. Use those values."
        )
    return weights


def _read_workdir(workdir: PathLike) -> tuple[ConfigDict, Weights]:
    directory = Workdir.named(workdir)
    config = directory.read_run().config
    if config.family != "lvlm":
        raise InputError(
            f"{directory.path} holds a {config.family!r} model; expected an 'lvlm' one."
        )
    if not (last := Checkpoints(directory.checkpoints).newest()):
        raise InputError(f"{directory.path} has no checkpoint that can be read. Train it first.")
    return config, last.averaged().arrays
