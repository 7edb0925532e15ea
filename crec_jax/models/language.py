"""The text encoder, which also encodes the attribute word."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, DTypeLike, Float, Int

from crec_jax.models.outputs import MASKED


class Lstm(nn.Module):
    """An LSTM that skips masked words, so that an unknown word leaves its state unchanged.

    The inputs of all steps are projected in one matrix product, outside the loop.
    """

    features: int

    @nn.compact
    def __call__(self, x: Float[Array, "B L D"], mask: Bool[Array, "B L"]) -> Float[Array, "B L C"]:
        inputs = nn.Dense(4 * self.features, dtype=x.dtype, name="input")(x)
        shape = (self.features, 4 * self.features)
        recurrent = self.param("recurrent", nn.initializers.lecun_normal(), shape).astype(x.dtype)
        zeros = jnp.zeros((len(x), self.features), x.dtype)
        if x.shape[1] == 1:  # A lone word has no state to multiply.
            return _cell(inputs[:, 0], zeros)[1][:, None]

        def step(state: tuple[Array, Array], word: tuple[Array, Array]) -> tuple[tuple, Array]:
            projected, is_word = word
            new = _cell(projected + state[1] @ recurrent, state[0])
            state = jax.tree.map(lambda a, b: jnp.where(is_word[:, None], a, b), new, state)
            return state, state[1]

        return jax.lax.scan(step, (zeros, zeros), (inputs.swapaxes(0, 1), mask.T))[1].swapaxes(0, 1)


def _cell(gates: Array, memory: Array) -> tuple[Array, Array]:
    write, forget, content, output = jnp.split(gates, 4, -1)
    memory = nn.sigmoid(forget) * memory + nn.sigmoid(write) * jnp.tanh(content)
    return memory, nn.sigmoid(output) * jnp.tanh(memory)


class TextEncoder(nn.Module):
    """Word vectors, an LSTM, one post-norm self-attention block, and attention pooling."""

    vocabulary_size: int
    word_width: int
    width: int
    heads: int
    dropout: float
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, tokens: Int[Array, "*B L"], mask: Bool[Array, "*B L"], train: bool
    ) -> Float[Array, "*B C"]:
        """Encodes each sequence of words as one vector.

        Args:
            tokens: The word ids, with any leading axes.
            mask: False for padding and for unknown words.
            train: Whether to use dropout.

        Returns:
            The pooled features.
        """
        batch_shape, length = tokens.shape[:-1], tokens.shape[-1]
        tokens, mask = tokens.reshape(-1, length), mask.reshape(-1, length)
        drop = nn.Dropout(self.dropout, deterministic=not train)

        def dense(features: int, name: str) -> nn.Dense:
            return nn.Dense(features, dtype=self.dtype, name=name)

        unit_normal = nn.initializers.normal(1.0)
        embed = nn.Embed(
            self.vocabulary_size, self.word_width, embedding_init=unit_normal, name="words"
        )
        x = Lstm(self.width, name="lstm")(embed(tokens).astype(self.dtype), mask)

        attention = nn.MultiHeadDotProductAttention(
            self.heads, dtype=self.dtype, dropout_rate=self.dropout, name="attention"
        )
        attended = attention(x, mask=mask[:, None, None], deterministic=not train)
        x = nn.LayerNorm(dtype=self.dtype, name="attention_norm")(x + drop(attended))
        hidden = drop(nn.relu(dense(4 * self.width, "expand")(x)))
        x = nn.LayerNorm(dtype=self.dtype, name="norm")(
            x + drop(dense(self.width, "shrink")(hidden))
        )

        if length > 1:
            scores = dense(1, "pool_score")(drop(nn.relu(dense(self.width // 2, "pool_hidden")(x))))
            weights = nn.softmax(jnp.where(mask[..., None], scores.astype(jnp.float32), MASKED), 1)
            x = x * weights.astype(self.dtype)
        return x.sum(1).reshape(*batch_shape, self.width)
