"""The paper's fusion (Eq. 5): two branches side by side, mixed with each head's alpha."""

import jax.numpy as jnp
from jaxtyping import Array

from crec_jax.models.fusions import Fused, Fusion, mean_over_words


class Parallel(Fusion):
    """Fuses the cells with the query in one branch, and with each word in the other."""

    def __call__(
        self, cells: Array, text: Array, words: Array, word_mask: Array, train: bool
    ) -> Fused:
        # One call serves both branches, since they share their weights.
        conditions = jnp.concatenate([text[:, :, None], words], 2)
        mask = jnp.concatenate([jnp.ones_like(word_mask[..., :1]), word_mask], 2)
        fused, attention = self.attend(cells, conditions, mask, train)

        alpha = self.alpha_box
        for_box = alpha * fused[:, :, 0] + (1 - alpha) * mean_over_words(fused[:, :, 1:], word_mask)
        alpha, pooled = self.alpha_counterfactual, fused.mean(-2)
        for_words = alpha * pooled[:, :, :1] + (1 - alpha) * pooled[:, :, 1:]
        return Fused(for_box.astype(cells.dtype), for_words.astype(cells.dtype), attention[:, :, 0])


build = Parallel.of
