"""What every model returns, so that one step, one evaluation and one predictor serve them all.

Axis names, throughout the project: P photos, Q queries per photo, L words per query,
K negatives per query, N candidate boxes, H and W rows and columns, C channels.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

MASKED = -1e9
# The name of the pmap axis, for statistics that a model takes across devices in training.
DEVICE_AXIS = "devices"


class Outputs(NamedTuple):
    """A model's float32 answer to P x Q queries."""

    boxes: Float[Array, "P Q N 4"]  # In canvas coordinates.
    box_logits: Float[Array, "P Q N"]
    # The log-odds that the query is counterfactual, with each word in turn as the attribute.
    word_logits: Float[Array, "P Q L"]
    fusion: Float[Array, "P Q C"]  # F_f of Eq. 8, pooled and projected.
    text: Float[Array, "P Q C"]  # F_T of Eq. 8.
    attention: Float[Array, "P Q N"]  # Where the query looks; sums to 1.
    # The area behind each of the N answers, where that isn't its box: a grid's cells.
    regions: Float[Array, "P Q N 4"] | None = None
    streams: Float[Array, "P Q 3 D"] | None = None  # The binding module's, for its regularisers.
    # Which word is the wrong one, from a model that has a head for that. Else `word_logits` say.
    blame_logits: Float[Array, "P Q L"] | None = None
    # The log-odds that each box is one of the query's objects, from a model that can give several.
    member_logits: Float[Array, "P Q N"] | None = None
    # The boxes that the N were chosen from, and their scores, from a model that searches.
    proposals: tuple[Float[Array, "P T 4"], Float[Array, "P Q T"]] | None = None


def weigh_words(
    word_logits: Float[Array, "*B L"], word_mask: Bool[Array, "*B L"]
) -> Float[Array, "*B L"]:
    """The log-odds of "this word was edited" against "the query is true", for each word.

    Any word is as likely to be the edited one before looking, so each has 1/n of the prior.
    """
    count = jnp.maximum(word_mask.sum(-1, keepdims=True), 1)
    return jnp.where(word_mask, word_logits - jnp.log(count), MASKED)


def counterfactual_logit(
    word_logits: Float[Array, "*B L"], word_mask: Bool[Array, "*B L"]
) -> Float[Array, "*B"]:
    """The log-odds that the query is counterfactual, when nobody names the edited word."""
    return jax.nn.logsumexp(weigh_words(word_logits, word_mask), axis=-1)
