"""The losses on a model's outputs. Each gives a value per query; the step averages them."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from crec_jax.models.outputs import MASKED, counterfactual_logit, weigh_words

PerQuery = Float[Array, "P Q"]


def _at(values: Float[Array, "P Q L"], index: Int[Array, "P Q"]) -> PerQuery:
    return jnp.take_along_axis(values, jnp.maximum(index, 0)[..., None], -1)[..., 0]


def counterfactual_loss(
    word_logits: Float[Array, "P Q L"],
    word_mask: Bool[Array, "P Q L"],
    attribute: Int[Array, "P Q"],
    is_counterfactual: Bool[Array, "P Q"],
) -> PerQuery:
    """L_cf (Eq. 7), given the attribute word; where `attribute` is -1, over all the words."""
    blind = counterfactual_logit(word_logits, word_mask)
    logit = jnp.where(attribute >= 0, _at(word_logits, attribute), blind)
    return optax.sigmoid_binary_cross_entropy(logit, is_counterfactual.astype(jnp.float32))


def word_loss(
    word_logits: Float[Array, "P Q L"],
    word_mask: Bool[Array, "P Q L"],
    attribute: Int[Array, "P Q"],
    is_counterfactual: Bool[Array, "P Q"],
) -> PerQuery:
    """Cross-entropy over "true", "word 1 is wrong", ... "word L is wrong". Not in the paper.

    It teaches the model to find the edited word, which the paper's model is told.
    """
    any_word = counterfactual_logit(word_logits, word_mask)
    edited = jnp.where(
        attribute >= 0, _at(weigh_words(word_logits, word_mask), attribute), any_word
    )
    return jax.nn.softplus(any_word) - jnp.where(is_counterfactual, edited, 0)


def blame_loss(
    blame_logits: Float[Array, "P Q L"],
    word_mask: Bool[Array, "P Q L"],
    attribute: Int[Array, "P Q"],
) -> PerQuery:
    """Cross-entropy over the words of a query that is known to be counterfactual."""
    return -_at(jax.nn.log_softmax(jnp.where(word_mask, blame_logits, MASKED)), attribute)


def contrastive_loss(
    fusion: Float[Array, "P Q C"],
    text: Float[Array, "P Q C"],
    negatives: Float[Array, "P Q K C"],
    negative_mask: Bool[Array, "P Q K"],
    temperature: float,
) -> PerQuery:
    """L_cl (Eq. 8), on cosine similarities."""
    texts = jnp.concatenate([text[..., None, :], negatives], -2)
    logits = optax.cosine_similarity(fusion[..., None, :], texts, epsilon=1e-6) / temperature
    mask = jnp.pad(negative_mask, [(0, 0), (0, 0), (1, 0)], constant_values=True)
    return -jax.nn.log_softmax(jnp.where(mask, logits, MASKED))[..., 0]
