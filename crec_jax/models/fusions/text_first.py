"""Table 8's serial fusion that takes the query first."""

import flax.linen as nn
from jaxtyping import Array

from crec_jax.models.fusions import Attend, Fused, Fusion, mean_over_words


class TextFirst(Fusion):
    """Fuses the cells with the query, and then the result with each word."""

    @nn.compact
    def __call__(
        self, cells: Array, text: Array, words: Array, word_mask: Array, train: bool
    ) -> Fused:
        fused, attention = self.attend_to_text(cells, text, train)
        second = Attend(self.attention, self.dropout, name="attend_second")
        fused, _ = second(fused, words, word_mask, train)
        return Fused(mean_over_words(fused, word_mask), fused.mean(-2), attention)


build = TextFirst.of
