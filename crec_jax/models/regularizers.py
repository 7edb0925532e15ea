"""TransBind's two regularisers (its section 7.3), on the binding module's streams for a pair."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int
from ml_collections import ConfigDict

from crec_jax.models.binding import Stream
from crec_jax.models.outputs import sum_over_devices
from input_pipeline.records import AttributeType

NO_STREAM = -1

# The stream that should follow an edit. "Not" asks about the same evidence, so none should.
FACTOR_STREAMS = {
    "attribute": Stream.ATTRIBUTE,
    "relation": Stream.RELATION,
    "quantifier": Stream.OBJECT,
    "negation": NO_STREAM,
}
_TYPE_STREAMS = {
    AttributeType.HEAD_NOUN: Stream.OBJECT,
    AttributeType.COLOR: Stream.ATTRIBUTE,
    AttributeType.SIZE: Stream.ATTRIBUTE,
    AttributeType.GENERIC: Stream.ATTRIBUTE,
    AttributeType.ABSOLUTE_LOCATION: Stream.RELATION,
    AttributeType.RELATION: Stream.RELATION,
    AttributeType.RELATION_OBJECT: Stream.RELATION,
}


def pair_terms(
    first: Float[Array, "*B F D"],
    second: Float[Array, "*B F D"],
    edited: Int[Array, "*B"],
    is_pair: Bool[Array, "*B"],
    config: ConfigDict,
) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
    """Computes the invariance loss on the unedited streams, and the change loss on the edited one.

    Args:
        first: The streams of each pair's first side.
        second: The streams of its second side.
        edited: The `Stream` that each pair's edit should move, or `NO_STREAM`.
        is_pair: False for the entries to leave out.
        config: The `binding` section of the config.

    Returns:
        The weighted sum, and both terms by name. All are this device's shares of the global means.
    """
    # Between directions, so that neither term can be met by scaling the streams. A pair's streams
    # start almost equal, where a cosine is flat and couldn't part them.
    distance = optax.safe_norm(_direction(first) - _direction(second), 0.0, axis=-1)
    is_edited = edited[..., None] == jnp.arange(len(Stream))

    def share(values: Array, mask: Array) -> Array:
        mask &= is_pair[..., None]
        return jnp.where(mask, values, 0).sum() / jnp.maximum(sum_over_devices(mask.sum()), 1)

    invariance = share(distance, ~is_edited)
    change = share(jax.nn.relu(config.margin - distance), is_edited)
    total = config.invariance_weight * invariance + config.change_weight * change
    return total, {"loss_invariance": invariance, "loss_change": change}


def query_terms(
    streams: Float[Array, "P Q F D"], edit_type: Int[Array, "P Q"], config: ConfigDict
) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
    """Applies `pair_terms` to C-REC's batches, where a counterfactual follows its true query.

    Args:
        streams: The streams of every query.
        edit_type: The `AttributeType` of a true query whose counterfactual is next, and else 0.
        config: The `binding` section of the config.

    Returns:
        What `pair_terms` returns.
    """
    table = np.array([NO_STREAM, *(_TYPE_STREAMS[kind] for kind in AttributeType)])
    following = jnp.roll(streams, -1, axis=1)
    return pair_terms(streams, following, jnp.asarray(table)[edit_type], edit_type > 0, config)


def _direction(x: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
    return x / optax.safe_norm(x, 1e-6, axis=-1, keepdims=True)
