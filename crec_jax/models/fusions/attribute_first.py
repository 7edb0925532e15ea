"""Table 8's serial fusion that takes the attribute first."""

import flax.linen as nn
from jaxtyping import Array

from crec_jax.models.fusions import Attend, Fused, Fusion, mean_over_words


class AttributeFirst(Fusion):
    """Fuses the cells with each word, and then each result with the query."""

    @nn.compact
    def __call__(
        self, cells: Array, text: Array, words: Array, word_mask: Array, train: bool
    ) -> Fused:
        fused, _ = self.attend(cells, words, word_mask, train)
        texts = text[:, :, None, None].repeat(word_mask.shape[-1], 2)
        second = Attend(self.attention, self.dropout, name="attend_second")
        fused, attention = second(fused, texts, word_mask[..., None], train)
        fused, attention = fused[:, :, :, 0], mean_over_words(attention[:, :, :, 0], word_mask)
        return Fused(mean_over_words(fused, word_mask), fused.mean(-2), attention)


build = AttributeFirst.of
