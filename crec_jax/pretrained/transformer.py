"""The one transformer block under every pretrained model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, Int, Shaped
from PIL import Image

from crec_jax import devices
from crec_jax.pretrained.hub import HubModel, Params
from input_pipeline.cache import Cache, content_key

# Past this many tokens, a CPU's cache holds the attention weights of only one head at a time.
_LONG = 400
# Texts are padded to a multiple of this length, because each length is compiled separately.
_LENGTH_STEP = 8

# By the names that Hugging Face configs give as `hidden_act`.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


@dataclasses.dataclass(frozen=True)
class Shape:
    """The sizes and conventions of a stack of blocks."""

    num_layers: int
    width: int
    num_heads: int
    mlp_width: int
    activation: str
    epsilon: float
    norm_first: bool = True  # BERT normalises after each residual sum instead.

    @classmethod
    def of(cls, config: Params) -> "Shape":
        """Reads the shape of a pre-norm tower from its Hugging Face config."""
        return cls(
            num_layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            num_heads=config["num_attention_heads"],
            mlp_width=config["intermediate_size"],
            activation=config["hidden_act"],
            epsilon=config["layer_norm_eps"],
        )


class LayerNames(NamedTuple):
    """Where a checkpoint keeps each part of a block, below the block's own prefix."""

    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    out: str = "self_attn.out_proj"
    up: str = "mlp.fc1"
    down: str = "mlp.fc2"
    attention_norm: str = "layer_norm1"
    mlp_norm: str = "layer_norm2"


CLIP_NAMES = LayerNames()
BERT_NAMES = LayerNames(
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    out="attention.output.dense",
    up="intermediate.dense",
    down="output.dense",
    attention_norm="attention.output.LayerNorm",
    mlp_norm="output.LayerNorm",
)


class Memory(NamedTuple):
    """The keys and values that one block's cross-attention reads, from `MemoryProjection`."""

    keys: Float[Array, "B S C"]
    values: Float[Array, "B S C"]
    mask: Shaped[Array, "#B #T S"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapter:
    """A residual update of a text's hidden states, inserted before one layer of a model.

    Attributes:
        change: A `jax.tree_util.Partial` from the hidden states and the visual tokens to the
            update. It must treat each token independently, so that a key-value cache stays valid.
        layer: The index of the layer whose input is updated.
        slots: A `Partial` from the visual tokens to each slot's attention map, if there are slots.
    """

    change: Callable[[Float[Array, "B T C"], Float[Array, "B N C"]], Float[Array, "B T C"]]
    layer: int = dataclasses.field(metadata={"static": True})
    slots: Callable | None = None


def _in_kernel_type(x: Array, kernel: Array, axes: Any, precision: Any) -> Array:
    return jax.lax.dot_general(x.astype(kernel.dtype), kernel, axes, precision, jnp.float32)


def _unpromoted(*arrays: Array | None, dtype: Any = None, inexact: bool = True) -> list[Any]:
    return list(arrays)


# A dense layer that multiplies in the type of its kernel and accumulates in float32. The precision
# of a model is therefore set by `with_kernels_in` alone.
_dense = functools.partial(nn.Dense, dot_general=_in_kernel_type, promote_dtype=_unpromoted)


def with_kernels_in(dtype: DTypeLike, params: Params) -> Params:
    """Puts parameters on the device.

    Args:
        dtype: The type of the matrices inside transformer blocks. All else keeps its type.
        params: Nested parameters.

    Returns:
        The same tree, of device arrays.
    """

    def place(path: Any, x: np.ndarray) -> Array:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        is_matrix = "/block" in name and x.ndim == 2
        return jax.device_put(x.astype(dtype, copy=False) if is_matrix else x)

    return jax.tree.map_with_path(place, params)


def attend(
    query: Float[Array, "B S C"],
    key: Float[Array, "B T C"],
    value: Float[Array, "B T C"],
    num_heads: int,
    mask: Shaped[Array, "#B #S T"] | None = None,
) -> Float[Array, "B S C"]:
    """Computes multi-head attention.

    Args:
        query: The projected queries.
        key: The projected keys.
        value: The projected values.
        num_heads: The number of heads, which must divide the width.
        mask: True where a query may attend to a key. A number counts that key so many times.

    Returns:
        The heads' outputs, concatenated.
    """

    def heads(x: Array) -> Array:
        return x.reshape(*x.shape[:2], num_heads, -1).swapaxes(1, 2)

    def mix(q: Array, k: Array, v: Array) -> Array:
        logits = (q * q.shape[-1] ** -0.5) @ k.swapaxes(-1, -2)
        if mask is not None:
            logits += jnp.maximum(jnp.log(mask.astype(logits.dtype)), -1e9)[:, None]
        return jax.nn.softmax(logits) @ v

    q, k, v = heads(query), heads(key), heads(value)
    if mask is None and key.shape[1] > _LONG and devices.target().platform == "cpu":
        each = jax.lax.map(lambda x: mix(*x), [jax.lax.collapse(x, 0, 2) for x in (q, k, v)])
        return each.reshape(q.shape).swapaxes(1, 2).reshape(query.shape)
    return mix(q, k, v).swapaxes(1, 2).reshape(query.shape)


class Block(nn.Module):
    """Self-attention, then cross-attention if a memory is given, and then an MLP."""

    shape: Shape

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T C"],
        mask: Shaped[Array, "#B #T T"] | None = None,
        memory: Memory | None = None,
    ) -> Float[Array, "B T C"]:
        shape = self.shape

        def attention(x: Array) -> Array:
            q, k, v = (_dense(shape.width, name=name)(x) for name in ("query", "key", "value"))
            return _dense(shape.width, name="out")(attend(q, k, v, shape.num_heads, mask))

        def cross_attention(x: Array) -> Array:
            assert memory is not None
            query = _dense(shape.width, name="cross_query")(x)
            mixed = attend(query, memory.keys, memory.values, shape.num_heads, memory.mask)
            return _dense(shape.width, name="cross_out")(mixed)

        def mlp(x: Array) -> Array:
            hidden = ACTIVATIONS[shape.activation](_dense(shape.mlp_width, name="up")(x))
            return _dense(shape.width, name="down")(hidden)

        layers = {"attention_norm": attention, "cross_norm": cross_attention, "mlp_norm": mlp}
        if memory is None:
            del layers["cross_norm"]
        for name, layer in layers.items():
            norm = nn.LayerNorm(shape.epsilon, name=name)
            x = x + layer(norm(x)) if shape.norm_first else norm(x + layer(x))
        return x


class Encoder(nn.Module):
    """A stack of blocks. With `memories`, one block runs for each of them, from block `first`."""

    shape: Shape

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T C"],
        mask: Shaped[Array, "#B #T T"] | None = None,
        memories: Sequence[Memory] | None = None,
        first: int = 0,
    ) -> Float[Array, "B T C"]:
        each = [None] * self.shape.num_layers if memories is None else memories
        for index, memory in enumerate(each, first):
            name = f"block{index}"
            if self.is_initializing():
                x = Block(self.shape, name=name)(x, mask, memory)
            else:
                x = _apply_block(self.shape, self.get_variable("params", name), x, mask, memory)
        return x


class MemoryProjection(nn.Module):
    """Projects a sequence to the keys and values of every block's cross-attention.

    They don't depend on the sequence that attends, so one image's serve all its questions.
    """

    shape: Shape

    @nn.compact
    def __call__(
        self, x: Float[Array, "B S D"], mask: Shaped[Array, "#B #T S"] | None = None
    ) -> list[Memory]:
        def project(index: int, name: str) -> Array:
            return _dense(self.shape.width, name=f"block{index}_{name}")(x)

        blocks = range(self.shape.num_layers)
        return [Memory(project(i, "key"), project(i, "value"), mask) for i in blocks]


@functools.partial(jax.jit, static_argnums=0)
def _apply_block(
    shape: Shape, params: Params, x: Array, mask: Array | None, memory: Memory | None
) -> Any:
    """Applies one block. It is traced once for a whole stack, which saves seconds at start-up."""
    return Block(shape, parent=None).apply({"params": params}, x, mask, memory)


def cut_patches(pixels: Float[Array, "B H W 3"], side: int) -> Float[Array, "B T C"]:
    """Flattens each patch into a row, so that the patch convolution is one matrix product."""
    count, height, width, _ = pixels.shape
    grid = pixels.reshape(count, height // side, side, width // side, side * 3)
    return grid.swapaxes(2, 3).reshape(count, -1, side * side * 3)


def read_patch_embedding(checkpoint: HubModel, prefix: str) -> Params:
    """Reads a patch convolution as the parameters of an `nn.Dense` over `cut_patches`."""
    params = checkpoint.dense(prefix)  # Reversing the axes leaves column, row, channel, output.
    kernel = params["kernel"].swapaxes(0, 1)
    return params | {"kernel": kernel.reshape(-1, kernel.shape[-1])}


def read_encoder(
    checkpoint: HubModel, prefix: str, num_layers: int, layout: LayerNames = CLIP_NAMES
) -> Params:
    """Reads the parameters of an `Encoder`.

    Args:
        checkpoint: The pretrained model.
        prefix: The blocks are stored under this prefix and their index, as in "encoder.layers.0".
        num_layers: The number of blocks.
        layout: The names of a block's parts in the checkpoint.

    Returns:
        The nested parameters.
    """
    return {
        f"block{index}": {
            name: (checkpoint.norm if name.endswith("norm") else checkpoint.dense)(
                f"{prefix}.{index}.{key}"
            )
            for name, key in layout._asdict().items()
        }
        for index in range(num_layers)
    }


def pad_ids(rows: Sequence[Sequence[int]], padding: int) -> Int[np.ndarray, "B T"]:
    """Pads lists of token ids on the right, to a common length that is a multiple of 8."""
    length = math.ceil(max(map(len, rows)) / _LENGTH_STEP) * _LENGTH_STEP
    return np.array([[*row, *[padding] * (length - len(row))] for row in rows], np.int32)


def cached_tokens(
    cache: Cache, image: Image.Image, encode: Callable[[Image.Image], np.ndarray]
) -> Float[np.ndarray, "N C"]:
    """Reads an image's visual tokens from a cache that is keyed by its pixels, or adds them."""
    key = content_key(repr(image.size).encode() + image.tobytes())
    if key not in cache:
        cache.write(key, {"tokens": encode(image)})
    return cache.read(key)["tokens"]


def in_batches(
    function: Callable[[np.ndarray], Array], rows: np.ndarray, sizes: tuple[int, ...]
) -> np.ndarray:
    """Embeds rows in batches of a few fixed sizes, since each size is compiled separately.

    Args:
        function: Embeds one batch.
        rows: The token ids, one row for each text.
        sizes: The batch sizes, smallest first. The largest that the rows half fill is used.

    Returns:
        One float16 embedding for each row.
    """
    size = max((size for size in sizes if size < 2 * len(rows)), default=sizes[0])
    padded = np.pad(rows, ((0, -len(rows) % size), (0, 0)), mode="edge")
    results = [function(batch) for batch in np.split(padded, len(padded) // size)]
    return np.concatenate(results)[: len(rows)].astype(np.float16)
