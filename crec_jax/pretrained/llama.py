"""A frozen Llama decoder (Touvron et al. 2023) that takes embeddings and has a key-value cache.

The axes are D for layers, B for the batch, T for new tokens, S for cached tokens, C for the hidden
width, K for the width of the keys, and V for the vocabulary. The layers' weights are stacked and
scanned over, so that a new input shape compiles one layer and not all of them.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, DTypeLike, Float, Int

from crec_jax.pretrained.hub import HubModel, Params
from input_pipeline.errors import InputError

# A layer's index, and a function that changes the hidden states that enter that layer.
Edit = tuple[int, Callable[[Array], Array]]

_MATRICES = {
    "query_key_value": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}


class Past(NamedTuple):
    """The key-value cache of earlier tokens, for every layer."""

    keys: Float[Array, "D B S K"]
    values: Float[Array, "D B S K"]
    mask: Bool[Array, "B S"]  # False for padding, which also gets no rotary position.

    def then(self, later: "Past") -> "Past":
        """Returns this cache with that of the later tokens appended."""
        axes = Past(2, 2, 1)  # type: ignore[arg-type]
        return jax.tree.map(lambda axis, *parts: jnp.concatenate(parts, axis), axes, self, later)


class Layer(nn.Module):
    """One decoder layer: grouped-query attention with rotary embeddings, then a gated MLP."""

    num_heads: int
    num_key_heads: int
    head_width: int
    mlp_width: int
    epsilon: float

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T C"],
        rotation: tuple[Array, Array],
        past: tuple[Array, Array] | None,
        mask: Bool[Array, "B T S+T"],
    ) -> tuple[Float[Array, "B T C"], tuple[Array, Array]]:
        rows, length, width = x.shape
        queries, keys = self.num_heads * self.head_width, self.num_key_heads * self.head_width

        def project(name: str, x: Array, outputs: int) -> Array:
            return _multiply(x, self.param(name, nn.initializers.zeros, (x.shape[-1], outputs)))

        def heads(x: Array) -> Array:
            return x.reshape(rows, x.shape[1], self.num_key_heads, -1, self.head_width)

        y = nn.RMSNorm(self.epsilon, name="attention_norm")(x)
        y = project("query_key_value", y, queries + 2 * keys)
        query, key, value = jnp.split(y, [queries, queries + keys], -1)
        query, key = (_rotate(heads(y), *rotation).reshape(y.shape) for y in (query, key))
        new = key, value
        if past is not None:
            key, value = (jnp.concatenate(both, 1) for both in zip(past, new, strict=True))
        # The query heads that share a key head go into one product, so the keys are never copied.
        query = heads(query * self.head_width**-0.5).transpose(0, 2, 3, 1, 4)
        key, value = (heads(y)[..., 0, :].swapaxes(1, 2) for y in (key, value))
        logits = jnp.einsum("bkgtc,bksc->bkgts", query, key)
        weights = jax.nn.softmax(jnp.where(mask[:, None, None], logits, -1e9))
        y = jnp.einsum("bkgts,bksc->bkgtc", weights, value).transpose(0, 3, 1, 2, 4)
        x += project("out", y.reshape(rows, length, queries), width)

        y = project("gate_up", nn.RMSNorm(self.epsilon, name="mlp_norm")(x), 2 * self.mlp_width)
        gate, up = jnp.split(y, 2, -1)
        return x + project("down", nn.silu(gate) * up, width), new


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The decoder as pure functions of the `params` from `read_decoder`.

    Gradients flow to the inputs, but not to the weight matrices.
    """

    layer: Layer
    num_layers: int
    rope_theta: float

    def embed(self, params: Params, ids: Int[Array, "*B"]) -> Float[Array, "*B C"]:
        """Returns the embeddings of token ids, which are the input of layer 0."""
        return params["embeddings"][ids]

    def run(
        self,
        params: Params,
        hidden: Float[Array, "B T C"],
        past: Past | None = None,
        start: int = 0,
        stop: int | None = None,
        edit: Edit | None = None,
    ) -> tuple[Float[Array, "B T C"], Past]:
        """Runs a range of layers on new tokens.

        Args:
            params: The decoder's weights.
            hidden: The input of layer `start`. Pad it on the right: attention is causal, so no real
                token attends to the padding.
            past: The cache of the earlier tokens, for this range of layers only.
            start: The first layer to run.
            stop: The layer to stop before, or None to run to the end.
            edit: A change to the input of one layer.

        Returns:
            The last layer's output, and the cache of the new tokens alone.
        """
        rows, length, _ = hidden.shape
        positions = jnp.arange(length)[None]
        mask = jnp.broadcast_to(jnp.tri(length, dtype=bool), (rows, length, length))
        if past is not None:
            positions += past.mask.sum(-1, keepdims=True)
            mask = jnp.concatenate([past.mask[:, None].repeat(length, 1), mask], -1)
        frequencies = self.rope_theta ** -np.linspace(
            0, 1, self.layer.head_width // 2, endpoint=False
        )
        angles = positions[..., None, None, None] * frequencies.astype(np.float32)
        rotation = jnp.cos(angles), jnp.sin(angles)

        def step(x: Array, inputs: tuple) -> tuple[Array, tuple[Array, Array]]:
            index, weights, earlier = inputs
            if edit is not None:
                x = jax.lax.cond(index == edit[0], edit[1], lambda x: x, x)
            return self.layer.apply({"params": weights}, x, rotation, earlier, mask)  # type: ignore[return-value]

        chosen = (jnp.arange(self.num_layers), params["layers"])
        chosen = jax.tree.map(lambda x: x[start:stop], chosen)
        hidden, new = jax.lax.scan(step, hidden, (*chosen, past and past[:2]))
        return hidden, Past(*new, jnp.ones((rows, length), bool))

    def logits(self, params: Params, hidden: Float[Array, "*B C"]) -> Float[Array, "*B V"]:
        """Returns the logits for the last layer's output. Pass only the positions you need."""
        normed = nn.RMSNorm(self.layer.epsilon).apply({"params": params["norm"]}, hidden)
        return _multiply(normed, params["head"])

    def generate(
        self,
        params: Params,
        past: Past,
        ids: Int[Array, "B T"],
        lengths: Int[Array, " B"],
        max_new: int,
        end: int,
        edit: Edit | None = None,
    ) -> Int[Array, "B max_new"]:
        """Continues prompts by greedy decoding.

        Args:
            params: The decoder's weights.
            past: The cache of the tokens before the prompts.
            ids: The prompts, padded on the right.
            lengths: The number of real tokens in each prompt.
            max_new: The most tokens to generate.
            end: The id of the end token.
            edit: A change to the input of one layer.

        Returns:
            The generated ids. A row that finishes early is padded with `end`.
        """
        hidden, prompt = self.run(params, self.embed(params, ids), past, edit=edit)
        past = past.then(prompt._replace(mask=jnp.arange(ids.shape[1]) < lengths[:, None]))
        rows, used = past.mask.shape
        empty_cache = jnp.zeros((self.num_layers, rows, max_new, past.keys.shape[-1]))
        past = past.then(Past(empty_cache, empty_cache, jnp.zeros((rows, max_new), bool)))
        first = self.logits(params, hidden[jnp.arange(rows), lengths - 1]).argmax(-1)

        def is_unfinished(state: tuple) -> Array:
            index, tokens, _ = state
            return (index < max_new - 1) & (tokens[:, index] != end).any()

        def extend(state: tuple) -> tuple:
            index, tokens, past = state
            last = tokens[:, index]
            hidden, new = self.run(params, self.embed(params, last[:, None]), past, edit=edit)
            chosen = jnp.where(last == end, end, self.logits(params, hidden[:, 0]).argmax(-1))
            past = Past(
                *map(jax.lax.dynamic_update_slice_in_dim, past, new, [used + index] * 3, (2, 2, 1))
            )
            return index + 1, tokens.at[:, index + 1].set(chosen), past

        tokens = jnp.full((rows, max_new), end).at[:, 0].set(first)
        return jax.lax.while_loop(is_unfinished, extend, (0, tokens, past))[1]


def read_decoder(
    checkpoint: HubModel, config: Params, prefix: str, dtype: DTypeLike
) -> tuple[Decoder, Params]:
    """Reads a Llama decoder from a checkpoint.

    Args:
        checkpoint: The model's files.
        config: The decoder's part of the model's config.
        prefix: The prefix of the decoder's tensor names.
        dtype: The dtype in which matrices are multiplied. Products are accumulated in float32.

    Returns:
        The decoder and its weights.

    Raises:
        InputError: The decoder is not a Llama model, or uses biases or scaled rotary embeddings.
    """
    rope = config.get("rope_parameters") or config
    is_plain = not config.get("rope_scaling") and rope.get("rope_type", "default") == "default"
    has_bias = config.get("attention_bias") or config.get("mlp_bias")
    if config.get("model_type") != "llama" or has_bias or not is_plain:
        raise InputError(
            f"{checkpoint.name} has no plain Llama decoder; run it with --backend=torch."
        )
    count, heads = config["num_hidden_layers"], config["num_attention_heads"]
    layer = Layer(
        heads,
        config.get("num_key_value_heads") or heads,
        config.get("head_dim") or config["hidden_size"] // heads,
        config["intermediate_size"],
        config["rms_norm_eps"],
    )

    def matrix(*keys: str) -> np.ndarray:
        return np.concatenate([checkpoint.tensor(f"{key}.weight").astype(dtype) for key in keys]).T

    def as_stored(x: np.ndarray) -> Array:
        # bfloat16 is stored as uint16, because XLA's CPU compiler would convert a whole bfloat16
        # array to float32 in order to slice it.
        x = np.ascontiguousarray(x)
        return jax.device_put(x.view(np.uint16) if x.dtype == jnp.bfloat16 else x)

    blocks = [f"{prefix}.layers.{index}" for index in range(count)]
    layers: Params = {
        name: as_stored(np.stack([matrix(*(f"{b}.{key}" for key in keys)) for b in blocks]))
        for name, keys in _MATRICES.items()
    }
    for name, key in _NORMS.items():
        layers[name] = {"scale": np.stack([checkpoint.tensor(f"{b}.{key}.weight") for b in blocks])}
    embeddings = f"{prefix}.embed_tokens"
    params = {
        "embeddings": checkpoint.tensor(f"{embeddings}.weight"),
        "layers": layers,
        "norm": {"scale": checkpoint.tensor(f"{prefix}.norm.weight")},
        "head": as_stored(matrix("lm_head" if "lm_head.weight" in checkpoint else embeddings)),
    }
    return Decoder(layer, count, rope["rope_theta"]), jax.device_put(params)


def in_float32(params: Params) -> Params:
    """Returns the same weights with the bfloat16 matrices converted to float32."""

    def to_float32(x: Array) -> Array:
        is_bfloat16 = x.dtype in (jnp.uint16, jnp.bfloat16)
        return jax.device_put(np.asarray(x).view(jnp.bfloat16).astype("f")) if is_bfloat16 else x

    return jax.tree.map(to_float32, params)


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _product(x: Array, kernel: Array, axis: int) -> Array:
    if kernel.dtype == jnp.uint16:
        kernel = jax.lax.bitcast_convert_type(kernel, jnp.bfloat16)
    rows = x.reshape(-1, x.shape[-1]).astype(kernel.dtype)
    product = jax.lax.dot_general(rows, kernel, (((1,), (axis,)), ((), ())), None, jnp.float32)
    return product.reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _multiply(x: Array, kernel: Array) -> Array:
    """Computes `x @ kernel`. The custom gradient keeps the backward pass in the kernel's dtype."""
    return _product(x, kernel, 0)


_multiply.defvjp(
    lambda x, kernel: (_product(x, kernel, 0), kernel),
    lambda kernel, gradient: (_product(gradient, kernel, 1), None),
)
