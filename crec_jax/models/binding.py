"""TransBind's binding module (its Algorithm 1), two ablations of it, and a plain adapter.

Further axis names: T text tokens, S slots, F streams, D the module's own width.
"""

import dataclasses
import enum
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from crec_jax.models.convolution import Maps
from crec_jax.models.layers import KERNEL_INIT
from crec_jax.models.outputs import MASKED

Dense = functools.partial(nn.Dense, kernel_init=KERNEL_INIT)

_EPSILON = 1e-8  # A slot that wins no cell takes the mean of all.


class Stream(enum.IntEnum):
    """The three queries, in their order along F."""

    OBJECT = 0
    ATTRIBUTE = 1
    RELATION = 2


@dataclasses.dataclass(frozen=True)
class Design:
    """The keys of `config.binding` that shape the module."""

    kind: str  # "full", "slots_only", "factors_only" or "plain".
    slots: int
    iterations: int
    hidden: int
    width: int

    @classmethod
    def of(cls, config: ConfigDict) -> "Design | None":
        """Reads `config.binding`. None means no module."""
        design = cls(**{field.name: config[field.name] for field in dataclasses.fields(cls)})
        return None if design.kind == "none" else design


class Bound(NamedTuple):
    """What the module makes of each text token."""

    update: Float[Array, "B T C"]  # To be added to the token. Zero at initialisation.
    streams: Float[Array, "B T F D"] | None  # H_obj, H_attr and H_rel, where there are three.


class SlotAttention(nn.Module):
    """Slots compete for the cells (Locatello et al. 2020).

    They start from learned vectors and not from noise, which would differ between a pair's sides.
    """

    slots: int
    iterations: int

    @nn.compact
    def __call__(
        self, cells: Float[Array, "B N D"], mask: Bool[Array, "B N"]
    ) -> Float[Array, "B S D"]:
        width = cells.shape[-1]
        project = functools.partial(Dense, width, use_bias=False)
        keys, values = project(name="key")(cells), project(name="value")(cells)
        query, query_norm = project(name="query"), nn.LayerNorm(name="query_norm")
        gru = nn.GRUCell(
            width, kernel_init=KERNEL_INIT, recurrent_kernel_init=KERNEL_INIT, name="gru"
        )
        mlp, mlp_norm = Mlp(2 * width, width, name="mlp"), nn.LayerNorm(name="mlp_norm")

        start = self.param("start", nn.initializers.normal(1.0), (self.slots, width))
        slots = jnp.broadcast_to(start, (len(cells), *start.shape))
        for _ in range(self.iterations):
            logits = jnp.einsum("bsd,bnd->bsn", query(query_norm(slots)), keys) * width**-0.5
            won = (nn.softmax(logits, axis=1) + _EPSILON) * mask[:, None]
            slots, _ = gru(slots, won / jnp.maximum(won.sum(-1, keepdims=True), _EPSILON) @ values)
            slots += mlp(mlp_norm(slots))
        return slots


class Mlp(nn.Module):
    """Two layers with a GELU between."""

    hidden: int
    features: int
    starts_at_zero: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        last = nn.initializers.zeros if self.starts_at_zero else KERNEL_INIT
        x = nn.gelu(Dense(self.hidden, name="hidden")(x))
        return nn.Dense(self.features, kernel_init=last, name="out")(x)


class Binding(nn.Module):
    """Lets each text token look at a photo. Tokens don't mix, so padded ones do no harm."""

    design: Design

    @nn.compact
    def __call__(
        self,
        text: Float[Array, "B T C"],
        visual: Float[Array, "B H W V"],
        mask: Bool[Array, "B H W"] | None = None,
    ) -> Bound:
        """`mask` is false for the cells that are padding."""
        x = text.astype(jnp.float32)
        # Updates are relative to a token's size, which is in the tens deep in a language model.
        size = jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + _EPSILON)
        x = nn.LayerNorm(name="text_norm")(x)
        if self.design.kind == "plain":
            hidden = _matching_hidden(self.design, text.shape[-1], visual.shape[-1])
            update, streams = Mlp(hidden, x.shape[-1], True, name="plain")(x), None
        else:
            mask = jnp.ones(visual.shape[:-1], bool) if mask is None else mask
            update, streams = self._bind(x, *self._remember(visual, mask))
        return Bound((size * update).astype(text.dtype), streams)

    def _remember(
        self, visual: Float[Array, "B H W V"], mask: Bool[Array, "B H W"]
    ) -> tuple[Float[Array, "B S D"], Bool[Array, "B S"]]:
        """Line 1: the slots or, without them, the cells themselves."""
        design, (count, rows, columns) = self.design, mask.shape
        cells = nn.LayerNorm(name="visual_norm")(visual.astype(jnp.float32))
        y, x = jnp.meshgrid(jnp.linspace(-1, 1, rows), jnp.linspace(-1, 1, columns), indexing="ij")
        # A slot is a mean over cells, so it knows where it is only if they do.
        places = Dense(design.width, use_bias=False, name="place")(jnp.stack([x, y], -1))
        cells = Dense(design.width, name="visual")(cells) + places
        cells = nn.LayerNorm(name="cell_norm")(cells).reshape(count, -1, design.width)
        mask = mask.reshape(count, -1)
        if design.kind == "factors_only":
            return cells, mask
        slots = SlotAttention(design.slots, design.iterations, name="slots")(cells, mask)
        return nn.LayerNorm(name="slot_norm")(slots), jnp.ones(slots.shape[:-1], bool)

    def _bind(
        self, x: Float[Array, "B T C"], memory: Float[Array, "B S D"], mask: Bool[Array, "B S"]
    ) -> tuple[Float[Array, "B T C"], Float[Array, "B T F D"] | None]:
        """Lines 2 to 4. "slots_only" has one query, as wide as the three together."""
        count = 1 if self.design.kind == "slots_only" else len(Stream)
        total = len(Stream) * self.design.width

        def split(y: Array) -> Array:
            return y.reshape(*y.shape[:2], count, -1)

        queries = split(Mlp(self.design.hidden, total, name="project")(x))
        keys, values = (
            split(Dense(total, use_bias=False, name=name)(memory)) for name in ("key", "value")
        )
        logits = jnp.einsum("btfd,bsfd->btfs", queries, keys) * keys.shape[-1] ** -0.5
        attention = nn.softmax(jnp.where(mask[:, None, None], logits, MASKED))
        streams = jnp.einsum("btfs,bsfd->btfd", attention, values)
        # The product binds what was asked to what was found, so that the two can be compared.
        both = jnp.concatenate(
            [y.reshape(*x.shape[:2], -1) for y in (streams, streams * queries)], -1
        )
        update = Mlp(total, x.shape[-1], True, name="compose")(both)
        return update, streams if count > 1 else None


@functools.cache
def _matching_hidden(design: Design, text_width: int, visual_width: int) -> int:
    """The hidden width that gives the plain adapter as many weights as the full module."""
    full = Binding(dataclasses.replace(design, kind="full"), parent=None)
    inputs = jnp.zeros((1, 1, text_width)), jnp.zeros((1, 1, 1, visual_width))
    shapes = jax.eval_shape(full.init, jax.random.key(0), *inputs)
    weights = sum(x.size for x in jax.tree.leaves(shapes))
    return round((weights - 3 * text_width) / (2 * text_width + 1))


def with_coverage(maps: Sequence[Maps], photo: Mapping[str, Array]) -> list[Maps]:
    """Gives C-REC's coarsest map a last channel: 1 on the photo, 0 on the letterbox's padding."""
    side, count = photo["image"].shape[1], maps[-1].shape[1]
    edges = jnp.arange(count + 1) * (side / count)
    low, high = photo["extent"][:, :2, None], photo["extent"][:, 2:, None]
    columns, rows = ((edges[1:] > low) & (edges[:-1] < high)).swapaxes(0, 1)
    covered = (rows[:, :, None] & columns[:, None]).astype(maps[-1].dtype)
    return [*maps[:-1], jnp.concatenate([maps[-1], covered[..., None]], -1)]


def bind_query(
    binding: Binding,
    maps: Sequence[Maps],
    text: Float[Array, "P Q C"],
    words: Float[Array, "P Q L C"],
) -> tuple[list[Maps], Array, Array, Float[Array, "P Q F D"] | None]:
    """Binds C-REC's F_t and each F_a to maps from `with_coverage`.

    Returns the maps without that channel, the new F_t and F_a, and the streams of F_t.
    """
    coarsest, covered = maps[-1][..., :-1], maps[-1][..., -1] > 0.5
    tokens = jnp.concatenate([text[:, :, None], words], 2)
    update, streams = binding(tokens.reshape(len(tokens), -1, text.shape[-1]), coarsest, covered)
    if streams is not None:
        streams = streams[:, :: tokens.shape[2]]
    tokens += update.reshape(tokens.shape)
    return [*maps[:-1], coarsest], tokens[:, :, 0], tokens[:, :, 1:], streams
