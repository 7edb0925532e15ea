"""What every model returns, so that one train step, evaluation and predictor serve them all.

The axis names throughout the project are P for photos, Q for queries per photo, L for words per
query, K for negatives per query, N for candidate boxes, H and W for rows and columns, and C for
channels.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

MASKED = -1e9  # The logit of a masked entry. It is finite, so that a fully masked row isn't NaN.
# The name of the pmap axis, for statistics that a model takes across devices in training.
DEVICE_AXIS = "devices"


def sum_over_devices(values: Any) -> Any:
    """Sums arrays over the train step's devices. Outside such a step, it returns them unchanged."""
    try:
        return jax.lax.psum(values, DEVICE_AXIS)
    except NameError:  # JAX raises this if no enclosing pmap or shard_map has that axis.
        return values


class Outputs(NamedTuple):
    """A model's float32 answer to P x Q queries."""

    boxes: Float[Array, "P Q N 4"]  # In canvas coordinates.
    box_logits: Float[Array, "P Q N"]
    # The log-odds that the query is counterfactual, with each word in turn as the attribute.
    word_logits: Float[Array, "P Q L"]
    fusion: Float[Array, "P Q C"]  # F_f of Eq. 8, pooled and projected.
    text: Float[Array, "P Q C"]  # F_T of Eq. 8.
    attention: Float[Array, "P Q N"]  # The query's attention over the N positions. It sums to 1.
    # The area that each of the N positions covers, if that isn't its box: a grid's cells.
    regions: Float[Array, "P Q N 4"] | None = None
    streams: Float[Array, "P Q 3 D"] | None = None  # The binding module's three streams.
    # Word attribution: highest for the wrong word. Without a word head, `word_logits` serve.
    blame_logits: Float[Array, "P Q L"] | None = None
    # The log-odds that each box is one of the query's objects, from a model that can give several.
    member_logits: Float[Array, "P Q N"] | None = None
    # The boxes that the N were chosen from, with their scores, from a model that proposes boxes.
    proposals: tuple[Float[Array, "P T 4"], Float[Array, "P Q T"]] | None = None


def weigh_words(
    word_logits: Float[Array, "*B L"], word_mask: Bool[Array, "*B L"]
) -> Float[Array, "*B L"]:
    """Computes the log-odds of "this word was edited" against "the query is true", for each word.

    The prior is uniform: each of a query's n words is the edited one with probability 1/n.

    Args:
        word_logits: The counterfactual logit with each word in turn as the attribute.
        word_mask: False for padding and for unknown words.

    Returns:
        The log-odds, with `MASKED` for the masked words.
    """
    count = jnp.maximum(word_mask.sum(-1, keepdims=True), 1)
    return jnp.where(word_mask, word_logits - jnp.log(count), MASKED)


def counterfactual_logit(
    word_logits: Float[Array, "*B L"], word_mask: Bool[Array, "*B L"]
) -> Float[Array, "*B"]:
    """Computes the log-odds that a query is counterfactual, without the oracle edited word.

    Args:
        word_logits: The counterfactual logit with each word in turn as the attribute.
        word_mask: False for padding and for unknown words.

    Returns:
        The logarithm of the mean of the words' odds.
    """
    return jax.nn.logsumexp(weigh_words(word_logits, word_mask), axis=-1)
