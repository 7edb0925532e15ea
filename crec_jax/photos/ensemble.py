"""An ensemble of heads. Trained from different seeds on few photos, they make different errors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from crec_jax.models.outputs import Outputs
from crec_jax.photos import score_fusion
from crec_jax.photos.head import FROZEN, Head
from crec_jax.photos.layers import Inputs
from crec_jax.photos.proposer import propose
from crec_jax.weights import STACKED, Weights, flatten, in_one_head, nest

# These parameters are the same in every head, and are stored once.
_SHARED = tuple(f"params/{part}/" for part in (*FROZEN, "tuning"))


class Ensemble(nn.Module):
    """Averages several heads, which all score the same candidates. It has the methods of `Head`.

    Attributes:
        make_head: Builds one head. Flax would adopt a `Head` field, and look for its parameters.
        size: The number of heads.
    """

    make_head: functools.partial[Head]
    size: int

    def __call__(self, photo: Inputs, query: Inputs, train: bool = False) -> Outputs:
        """Runs `encode_photos` and then `answer`."""
        return self.answer(self.encode_photos(photo, train), query, train)

    def encode_photos(self, photo: Inputs, train: bool) -> Inputs:
        """Passes on the frozen features, as each head would."""
        return self.make_head(parent=None).encode_photos(photo, train)

    def embed_queries(self, query: Inputs, train: bool) -> Float[Array, "*B C"]:
        """Returns the heads' embeddings of each query, concatenated."""
        return jnp.concatenate(self._for_every_head("embed_queries", train)(query), -1)

    def answer(self, photo: Inputs, query: Inputs, train: bool) -> Outputs:
        """Averages the heads' answers.

        Args:
            photo: The result of `encode_photos`.
            query: The featurizer's arrays, as `Head.answer` takes them.
            train: Whether to apply dropout and noise.

        Returns:
            The mean outputs. Box scores are averaged as probabilities, and the features for the
            contrastive loss are concatenated.
        """
        if self.is_initializing():
            self._initialize_heads(photo, query)
        apply_all, head = self._for_every_head("answer", train), self.make_head(parent=None)
        if head.num_proposals and "proposed" not in query:
            # Only the proposers' scores are used from this first pass, so XLA drops the rest.
            unset = jnp.zeros((*query["is_word"].shape[:2], head.num_proposals), np.int32)
            boxes, scores = apply_all(photo, query | {"proposed": unset}).proposals
            proposed = propose(scores.mean(0), boxes[0], head.num_candidates, head.num_proposals)
            self.sow("intermediates", "proposed", proposed, reduce_fn=lambda _, latest: latest)
            query = query | {"proposed": proposed}
        each = apply_all(photo, query)
        probabilities = nn.sigmoid(each.box_logits).mean(0)
        return jax.tree.map(lambda x: x.mean(0), each)._replace(
            box_logits=score_fusion.log_odds(probabilities),
            fusion=jnp.concatenate(each.fusion, -1),
            text=jnp.concatenate(each.text, -1),
        )

    @nn.nowrap
    def _for_every_head(self, method: str, train: bool) -> Callable[..., Any]:
        """Returns a function that runs a method of every head, and stacks the results."""
        shared = flatten({"params": self.variables["params"]})
        stacked = {path: shared.pop(path) for path in list(shared) if path.startswith(STACKED)}
        keys = {"dropout": jax.random.split(self.make_rng("dropout"), self.size)} if train else {}
        head = self.make_head(parent=None)

        @jax.jit  # Both passes share one trace. `vmap` would take longer to trace than `map`.
        def apply_all(*inputs: Inputs) -> Any:
            def one(own: tuple[Weights, dict[str, Array]]) -> Any:
                weights = shared | {in_one_head(path): x for path, x in own[0].items()}
                return head.apply(nest(weights), *inputs, train, method=method, rngs=own[1])

            return jax.lax.map(one, (stacked, keys))

        return apply_all

    @nn.nowrap
    def _initialize_heads(self, photo: Inputs, query: Inputs) -> None:
        head, keys = self.make_head(parent=None), jax.random.split(self.make_rng(), self.size)
        drawn = jax.vmap(lambda key: head.init(key, photo, query, False, method="answer"))(keys)
        for name, part in nest(_stored(flatten(drawn)))["params"].items():
            self.put_variable("params", name, part)


def join(heads: Sequence[Weights]) -> Weights:
    """Joins the weights of single heads.

    Args:
        heads: The weights of heads that were trained on the same rows.

    Returns:
        The weights of an `Ensemble`.
    """
    return _stored(jax.tree.map(lambda *each: np.stack(each), *heads))


def _stored(stacked: Weights) -> Weights:
    """Keeps one copy of the shared parameters, and moves the others under `STACKED`."""
    shared = {path: x[0] for path, x in stacked.items() if path.startswith(_SHARED)}
    own = {path: x for path, x in stacked.items() if path not in shared}
    return shared | {path.replace("params/", STACKED, 1): x for path, x in own.items()}
