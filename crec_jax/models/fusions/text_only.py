"""Table 8's baseline, which has no attribute branch."""

from jaxtyping import Array

from crec_jax.models.fusions import Fused, Fusion


class TextOnly(Fusion):
    """Fuses the cells with the whole query alone, so that every word gets the same features."""

    def __call__(
        self, cells: Array, text: Array, words: Array, word_mask: Array, train: bool
    ) -> Fused:
        fused, attention = self.attend_to_text(cells, text, train)
        return Fused(fused, fused.mean(-2, keepdims=True).repeat(word_mask.shape[-1], 2), attention)


build = TextOnly.of
