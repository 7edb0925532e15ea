"""Several heads that answer as one. Trained apart on few photos, they make different mistakes."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from crec_jax.families.photos.head import FROZEN, HEADS_AXIS, Head
from crec_jax.families.photos.scene import Inputs
from crec_jax.models.outputs import Outputs
from crec_jax.weights import STACKED, Weights, flatten, in_one_head, nest

# Stored once, so the encoders' evidence is worked out once too.
_SHARED = tuple(f"params/{part}/" for part in (*FROZEN, "tuning"))


class Committee(nn.Module):
    """See `crec_jax.families.protocol.Family.model`. Its heads weigh the same candidates."""

    make_head: functools.partial[Head]  # Flax would adopt a head itself, and look for its weights.
    size: int

    def encode_photos(self, photo: Inputs, train: bool) -> Inputs:
        """As any one head does."""
        return self.make_head(parent=None).encode_photos(photo, train)

    def embed_queries(self, query: Inputs, train: bool) -> Float[Array, "*B C"]:
        """The heads' embeddings, end to end."""
        return jnp.concatenate(self._ask("embed_queries", query, train=train)[0], -1)

    def answer(self, photo: Inputs, query: Inputs, train: bool) -> Outputs:
        """The heads' mean answer."""
        if self.is_initializing():
            self._draw_weights(photo, query)
        each, noted = self._ask("answer", photo, query, train=train)
        for name, x in noted.get("intermediates", {}).items():
            self.sow("intermediates", name, x[0], reduce_fn=lambda _, latest: latest)
        support = nn.sigmoid(each.box_logits).mean(0)
        return jax.tree.map(lambda x: x.mean(0), each)._replace(
            box_logits=jnp.log(support + 1e-9) - jnp.log1p(-support),
            fusion=jnp.concatenate(each.fusion, -1),
            text=jnp.concatenate(each.text, -1),
        )

    @nn.nowrap
    def _ask(self, method: str, *inputs: Inputs, train: bool) -> tuple:
        """Each head's results and notes, along a new first axis."""
        shared = flatten({"params": self.variables["params"]})
        stacked = {path: shared.pop(path) for path in list(shared) if path.startswith(STACKED)}
        head = self.make_head(in_committee=True, parent=None)

        def ask(own: Weights, keys: dict[str, Array]) -> tuple:
            weights = shared | {in_one_head(path): x for path, x in own.items()}
            options = {"method": method, "rngs": keys, "mutable": "intermediates"}
            return head.apply(nest(weights), *inputs, train, **options)  # type: ignore[arg-type]

        keys = {"dropout": jax.random.split(self.make_rng("dropout"), self.size)} if train else {}
        return jax.vmap(ask, axis_name=HEADS_AXIS)(stacked, keys)

    @nn.nowrap
    def _draw_weights(self, photo: Inputs, query: Inputs) -> None:
        head, keys = self.make_head(parent=None), jax.random.split(self.make_rng(), self.size)
        drawn = jax.vmap(lambda key: head.init(key, photo, query, False, method="answer"))(keys)
        for name, part in nest(_stored(flatten(drawn)))["params"].items():
            self.put_variable("params", name, part)


def join(heads: Sequence[Weights]) -> Weights:
    """A committee's weights, from heads that were trained on the same rows."""
    return _stored(jax.tree.map(lambda *each: np.stack(each), *heads))


def _stored(stacked: Weights) -> Weights:
    shared = {path: x[0] for path, x in stacked.items() if path.startswith(_SHARED)}
    own = {path: x for path, x in stacked.items() if path not in shared}
    return shared | {path.replace("params/", STACKED, 1): x for path, x in own.items()}
