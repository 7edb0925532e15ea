"""Slots that hold objects without training: each takes the most salient place that is left.

Slot Attention, trained on answers alone, settles on the same slots for every photo.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# A cell is about a third in a slot when it is this far from it, in either measure. Both were
# chosen for foreground ARI on built-in scenes that are neither trained nor evaluated on.
_REACH = 0.23  # In sides of the map.
_LIKENESS = 5.0  # In the root mean square of the centred cells' lengths.
_TINY = 1e-12


def centre(cells: Float[Array, "B H W C"], mask: Bool[Array, "B H W"]) -> Float[Array, "B H W C"]:
    """The cells less their photo's median, which stands for its background. Padding becomes 0."""
    known = jnp.where(mask[..., None], jax.lax.stop_gradient(cells), jnp.nan)
    return jnp.where(mask[..., None], cells - jnp.nanmedian(known, (1, 2), keepdims=True), 0)


def group_cells(
    centred: Float[Array, "B H W C"], mask: Bool[Array, "B H W"], slots: int, iterations: int
) -> Float[Array, "B S N"]:
    """Each slot's part of each cell's salience, which is its squared length and sums to 1.

    A slot starts on the densest salience, moves by mean shift, and takes the cells that are near
    and alike. The next one gets what remains, so slots that aren't needed stay almost empty.
    """
    count, rows, columns = mask.shape
    cells = jax.lax.stop_gradient(centred).reshape(count, rows * columns, -1)
    salience = (cells * cells).sum(-1)
    total = salience.sum(-1, keepdims=True) + _TINY
    looks = cells * jnp.sqrt(mask.sum((1, 2))[:, None] / total)[..., None]
    places = jnp.stack(jnp.meshgrid(jnp.arange(columns) / columns, jnp.arange(rows) / rows), -1)
    places = jnp.broadcast_to(places.reshape(-1, 2), (count, rows * columns, 2))
    points = jnp.concatenate([looks / _LIKENESS, places / _REACH], -1)

    def group(points: Float[Array, "N C"], salience: Float[Array, " N"]) -> Float[Array, "S N"]:
        def near(middles: Float[Array, "*M C"]) -> Float[Array, "*M N"]:
            lengths = (middles * middles).sum(-1, keepdims=True) + (points * points).sum(-1)
            # The fourth power of the distance has a flat top, so that an object is taken whole.
            return jnp.exp(-((lengths - 2 * jnp.dot(middles, points.T, precision="highest")) ** 2))

        around = near(points)

        def take(left: Array, _: None) -> tuple[Array, Array]:
            held = left * around[(left * (around @ left)).argmax()]
            for _step in range(iterations):
                held = left * near(held @ points / (held.sum() + _TINY))
            return left - held, held

        return jax.lax.scan(take, salience, length=slots)[1]

    return jax.vmap(group)(points, salience / total)
