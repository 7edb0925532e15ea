"""Dual-branch attentive fusion (DAF): the attention of Eq. 2-4, and the ways to combine it.

Each file here has a `build(config.model)`, and `config.model.fusion` names one.
"""

import functools
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from crec_jax.models.layers import BatchNorm, leaky_relu, moments

_RELEASE_HEADS = 2  # The attention heads of the authors' code, which `kind="release"` follows.


class Attend(nn.Module):
    """Collects the cells that match each of M conditions, and diffuses the result back over them.

    With `kind="paper"` it follows Eq. 2-4. With "release" it follows the authors' code, which has
    two heads, a sigmoid to diffuse, and an output convolution with BatchNorm.
    """

    kind: str
    dropout: float = 0.0

    @nn.compact
    def __call__(
        self,
        cells: Float[Array, "*B N C"],
        conditions: Float[Array, "*B M D"],
        mask: Bool[Array, "*B M"],
        train: bool,
    ) -> tuple[Float[Array, "*B M N C"], Float[Array, "*B M N"]]:
        """Fuses the cells with each condition.

        Args:
            cells: The image features.
            conditions: The text features, such as F_t or each word's F_a.
            mask: False for the conditions that are padding, which BatchNorm leaves out.
            train: Whether to use dropout and the batch's own BatchNorm statistics.

        Returns:
            The fused cells for each condition, and the collecting attention.
        """
        width, dtype = cells.shape[-1], cells.dtype
        heads = 1 if self.kind == "paper" else _RELEASE_HEADS
        drop = nn.Dropout(self.dropout, deterministic=not train)

        def project(x: Array, name: str) -> Array:
            y = nn.Dense(width, dtype=dtype, name=name)(x).reshape(*x.shape[:-1], heads, -1)
            return nn.sigmoid(y) if self.kind == "paper" else y  # Eq. 2.

        def scores(queries: Array, name: str) -> Array:
            keys = project(cells, name)
            return jnp.einsum(
                "...mhc,...nhc->...mhn", queries, keys, preferred_element_type="float32"
            )

        queries = project(conditions, "query")
        if self.kind == "paper":
            collect = nn.softmax(scores(queries, "collect")[..., 0, :])  # Eq. 3.
            diffuse = nn.softmax(scores(project(conditions, "query_diffuse"), "diffuse")[..., 0, :])
            collected = drop(collect).astype(dtype) @ cells
            update = drop(diffuse).astype(dtype)[..., None] * collected[..., None, :]
            return cells[..., None, :, :] + update, collect  # Eq. 4.

        queries = queries * (width // heads) ** -0.5
        collect = nn.softmax(scores(queries, "collect"))
        diffuse = drop(nn.sigmoid(scores(queries, "diffuse"))).astype(dtype)
        collected = jnp.einsum(
            "...mhn,...nhc->...mhc", drop(collect).astype(dtype), project(cells, "value")
        )
        # The 1x1 convolution is linear, so it can act on one vector before that is spread N times.
        shape = (heads, width // heads, width)
        kernel = self.param("out", nn.initializers.lecun_normal(in_axis=(0, 1)), shape)
        # One product over both heads would lay the channels out far apart, which slows the spread.
        outputs = [collected[..., h, :] @ kernel[h].astype(dtype) for h in range(heads)]
        spread = (diffuse[..., h, :, None] * x[..., None, :] for h, x in enumerate(outputs))
        update = functools.reduce(jnp.add, spread)
        scale, shift = BatchNorm(width, name="bn")(
            moments(update, mask[..., None]) if train else None
        )
        fused = cells[..., None, :, :] + (update * scale + shift).astype(dtype)
        return leaky_relu(fused), collect.mean(-2)


class Fused(NamedTuple):
    """The fusion feature F_f of Eq. 5, in the form that each head takes."""

    for_box: Float[Array, "P Q N C"]
    for_words: Float[Array, "P Q L C"]  # Average-pooled, with each word in turn as the attribute.
    attention: Float[Array, "P Q N"]


class Fusion(nn.Module):
    """The base class of fusions. A subclass defines `__call__`.

    In training the alphas are traced arrays, so choose by them with `jnp.where` and not with `if`.

    Attributes:
        attention: "release" attends as the authors' code does, and "paper" as Eq. 2-4 do.
        alpha_box: The weight of the query's branch in the box head's input (Eq. 5).
        alpha_counterfactual: The same for the counterfactual head.
        dropout: The dropout rate of the attention weights.
    """

    attention: str = "release"
    alpha_box: float = 1.0
    alpha_counterfactual: float = 0.25
    dropout: float = 0.1

    @classmethod
    def of(cls, config: ConfigDict, **own_fields: Any) -> Self:
        """Builds the fusion from the `model` section of a config, and any fields of its own."""
        alphas = config.alpha_box, config.alpha_counterfactual
        return cls(config.attention, *alphas, config.attention_dropout, **own_fields)

    def setup(self) -> None:
        self.attend = Attend(self.attention, self.dropout)

    def __call__(
        self,
        cells: Float[Array, "P Q N C"],
        text: Float[Array, "P Q D"],
        words: Float[Array, "P Q L D"],
        word_mask: Bool[Array, "P Q L"],
        train: bool,
    ) -> Fused:
        """Fuses the cells with the query and with its words.

        Args:
            cells: The neck's output.
            text: The text feature F_t.
            words: The attribute feature F_a of each word.
            word_mask: False for padding and for unknown words.
            train: Whether to use dropout and the batch's own BatchNorm statistics.

        Returns:
            The input of each head, and the query's attention over the cells.
        """
        raise NotImplementedError

    def attend_to_text(
        self, cells: Float[Array, "P Q N C"], text: Float[Array, "P Q D"], train: bool
    ) -> tuple[Float[Array, "P Q N C"], Float[Array, "P Q N"]]:
        """Runs the query's branch of the fusion, and returns the fused cells and the attention."""
        is_there = jnp.ones((*text.shape[:2], 1), bool)
        fused, attention = self.attend(cells, text[:, :, None], is_there, train)
        return fused[:, :, 0], attention[:, :, 0]


def mean_over_words(
    x: Float[Array, "P Q L *rest"], word_mask: Bool[Array, "P Q L"]
) -> Float[Array, "P Q *rest"]:
    """Averages over a query's words, for a result that must not depend on knowing the edited one.

    Args:
        x: A value for each word.
        word_mask: False for padding and for unknown words, which are left out.

    Returns:
        The mean, or zeros for a query without a known word.
    """
    weights = word_mask / jnp.maximum(word_mask.sum(-1, keepdims=True), 1)
    return jnp.einsum("pql,pql...->pq...", weights.astype(x.dtype), x)
