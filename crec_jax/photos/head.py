"""The trained part: it weighs each word against each candidate box.

T counts all of a photo's detections; the first N are the candidates.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from crec_jax.models.outputs import Outputs
from crec_jax.photos import geometry

Inputs = dict[str, Array]

ENCODERS = ("owlvit", "siglip")


class Scene(NamedTuple):
    """A photo, ready for any query."""

    detections: Float[Array, "P C T"]  # Scaled, so that with `bias` they give OWL-ViT's logits.
    bias: Float[Array, "P T"]
    surroundings: Float[Array, "P T 2N"]  # Which detections are inside, then near, a candidate.
    owlvit: Float[Array, "P N C"]
    siglip: Float[Array, "P N C"]
    objectness: Float[Array, "P N"]
    candidates: Float[Array, "P N C"]
    relations: Float[Array, "P K N N"]
    boxes: Float[Array, "P N 4"]


class Centres(nn.Module):
    """Removes what all of an encoder's embeddings share, which is most of their length."""

    @nn.compact
    def __call__(self, inputs: Inputs) -> list[Array]:
        centred = []
        for name in ENCODERS:
            x = inputs[name].astype(jnp.float32)
            x -= self.param(name, nn.initializers.zeros, x.shape[-1:])
            centred.append(x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6))
        return centred


class Mlp(nn.Module):
    """Two layers."""

    hidden: int
    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return nn.Dense(self.width)(nn.relu(nn.Dense(self.hidden)(x)))


class SceneEncoder(nn.Module):
    """Describes each candidate by its looks, its place, and its place among its like."""

    width: int
    dropout: float

    @nn.compact
    def __call__(self, photo: Inputs, train: bool) -> Scene:
        count = photo["siglip"].shape[1]
        everything, boxes = photo["boxes"], photo["boxes"][:, :count]
        objectness = photo["objectness"][:, :count]
        detections = photo["owlvit"].astype(jnp.float32)
        owlvit, siglip = Centres(name="centres")(photo | {"owlvit": detections[:, :count]})
        drop = nn.Dropout(self.dropout, deterministic=not train)
        looks = nn.Dense(self.width)(12 * drop(jnp.concatenate([owlvit, siglip], -1)))
        looks += Mlp(self.width, self.width)(5 * jnp.sqrt(photo["colors"].astype(jnp.float32)))

        own = jnp.stack([objectness, objectness - objectness.max(-1, keepdims=True)], -1) / 2 + 1
        own = jnp.concatenate([own, geometry.describe(boxes)], -1)
        relations = geometry.Pairs(boxes, boxes).relations()
        likeness = owlvit @ owlvit.swapaxes(1, 2)
        peers = (
            nn.sigmoid(8 * likeness - 4)
            * nn.sigmoid(nn.Dense(1)(own)[..., 0] + objectness + 2)[:, None]
        )
        ranks = jnp.log(0.2 + (relations * peers[:, None]).sum(-1)).swapaxes(1, 2) + 1
        place = Mlp(2 * self.width, self.width)(jnp.concatenate([own, ranks], -1))
        candidates = nn.LayerNorm()(looks + 2 * place)

        pairs = geometry.Pairs(boxes, everything)
        votes = pairs.iou**4 * jnp.exp(photo["objectness"] / 2)[:, None] + 1e-12
        voted = 10 * geometry.offsets(boxes, votes @ everything / votes.sum(-1, keepdims=True))
        hidden = nn.relu(nn.Dense(self.width)(jnp.concatenate([candidates / 4, voted, own], -1)))
        offsets = nn.Dense(4, kernel_init=nn.initializers.zeros)(hidden) / 4
        inside = pairs.holds**4 * (1 - pairs.iou)
        return Scene(
            detections=(detections * photo["scale"][..., None]).swapaxes(1, 2),
            bias=photo["shift"] * photo["scale"],
            surroundings=jnp.concatenate([inside, pairs.is_near], 1).swapaxes(1, 2),
            owlvit=owlvit,
            siglip=siglip,
            objectness=objectness,
            candidates=candidates,
            relations=relations,
            boxes=geometry.shift(boxes, offsets),
        )


class Context(nn.Module):
    """Tells each word its role, from its neighbours and from what comes before and after it."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "P Q L C"], is_word: Bool[Array, "P Q L"]
    ) -> Float[Array, "P Q L C"]:
        width, mask = x.shape[-1], is_word[..., None]
        x *= mask
        local = nn.relu(nn.Dense(width)(jnp.concatenate([_roll(x, 1), x, _roll(x, -1)], -1)))
        before, after = jnp.split(nn.sigmoid(nn.Dense(width)(local) - 2) * mask, 2, -1)
        earlier = jnp.tri(x.shape[2], k=-1)
        seen = [jnp.tanh(earlier @ before), jnp.tanh(earlier.T @ after)]
        return nn.LayerNorm()(x + Mlp(width, width)(jnp.concatenate([local, *seen], -1)))


def evidence(scene: Scene, raw: Array, owlvit: Array, siglip: Array, mask: Array) -> list[Array]:
    """What the frozen encoders say about each word and candidate: P x Q x L x N arrays."""
    count = scene.boxes.shape[1]
    logits = jnp.einsum("pqlc,pct->pqlt", raw, scene.detections) + scene.bias[:, None, None]
    best, own = logits.max(-1, keepdims=True), logits[..., :count]
    pooled = jnp.einsum("pqlt,ptn->pqln", jnp.exp(logits - best), scene.surroundings)
    inside, near = jnp.split(jnp.log(pooled + 1e-3), 2, -1)
    objectness = scene.objectness[:, None, None]
    salience = nn.softmax(objectness / 2)
    cues = [own / 3 + 2, (own - best) / 3 + 1, (own - objectness) / 3 + 1, inside / 2, near / 2]
    cues.append(jnp.broadcast_to(best / 2 + 2, own.shape))
    for words, boxes in ((owlvit, scene.owlvit), (siglip, scene.siglip)):
        cosine = 12 * jnp.einsum("pqlc,pnc->pqln", words, boxes)
        cues += [cosine, cosine - (cosine * salience).sum(-1, keepdims=True)]
    return cues


class Compare(nn.Module):
    """Lets each candidate count its rivals and landmarks in every direction."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "P Q N C"], sentence: Float[Array, "P Q 1 C"], relations: Array
    ) -> Float[Array, "P Q N C"]:
        width, y = x.shape[-1], nn.LayerNorm()(x)
        marks = nn.Dense(3)(y)
        marks = nn.sigmoid(marks - 1 + jnp.minimum(marks - marks.max(2, keepdims=True) + 2, 0))
        counts = jnp.einsum("pknm,pqmj->pqnkj", relations, marks).reshape(*x.shape[:3], -1)
        y = nn.Dense(width)(jnp.concatenate([y, jnp.log(counts + 0.2) + 1], -1))
        scale, shift = jnp.split(nn.Dense(2 * width)(sentence), 2, -1)
        return x + nn.Dense(width)(nn.relu(y * (1 + scale) + shift))


class Head(nn.Module):
    """See `crec_jax.family.Family.model`."""

    width: int
    pair_width: int
    num_layers: int
    dropout: float
    word_dropout: float
    alpha: float

    def setup(self) -> None:
        self.scene = SceneEncoder(self.width, self.dropout)
        self.centres = Centres()
        self.embed = nn.Dense(self.width)

    def encode_photos(self, photo: Inputs, train: bool) -> Scene:
        """Everything that doesn't depend on the query."""
        return self.scene(photo, train)

    def embed_queries(self, query: Inputs, train: bool) -> Float[Array, "*B C"]:
        """The mean of the words' embeddings."""
        mask = query["is_word"][..., None]
        return self.embed(20 * (self.centres(query)[0] * mask).sum(-2) / mask.sum(-2).clip(1))

    @nn.compact
    def answer(self, scene: Scene, query: Inputs, train: bool) -> Outputs:
        """The text branch picks a box, and the attribute branch judges each word against it."""
        is_word, pair = query["is_word"], self.pair_width
        mask = is_word[..., None]
        owlvit, siglip = self.centres(query)
        embedded = self.embed(20 * owlvit)
        drop = nn.Dropout(self.word_dropout, deterministic=not train)
        words = Context()(drop(embedded), is_word)
        weights = nn.softmax(nn.Dense(1)(words), 2, where=mask)
        sentence = (weights * words).sum(2, keepdims=True)

        cues = evidence(scene, query["owlvit"].astype(jnp.float32), owlvit, siglip, mask)
        learnt = jnp.einsum("pqlc,pnc->pqln", nn.Dense(self.width)(words), scene.candidates)
        cues = jnp.stack([*cues, learnt / self.width**0.5], -1)
        gain, key, bias, role, ask = (
            x[..., None, :] for x in jnp.split(nn.Dense(5 * pair)(words), 5, -1)
        )
        value = nn.Dense(pair)(scene.candidates)[:, None, None]
        matches = nn.relu(nn.Dense(pair)(cues) * (1 + gain / 2) + key * value / 2 + bias / 2)
        fit = nn.Dense(1, kernel_init=nn.initializers.zeros)(matches)[..., 0] * mask

        x = nn.Dense(self.width)((matches * (nn.sigmoid(role) * mask[..., None])).sum(2))
        x += scene.candidates[:, None] * nn.Dense(self.width)(sentence) / 2
        for _ in range(self.num_layers):
            x = Compare()(x, sentence, scene.relations)
        x = nn.LayerNorm()(x)
        log_shares = nn.log_softmax(
            nn.Dense(1)(x)[..., 0] + fit.sum(2) + scene.objectness[:, None] / 2
        )

        whole = nn.Dense(pair)(x)[:, :, None] * (1 + ask)
        fused = self.alpha * whole + (1 - self.alpha) * nn.Dense(pair)(matches)  # Eq. 5.
        doubt = nn.Dense(1)(nn.relu(fused))[..., 0] - fit
        shares = jnp.exp(log_shares)
        return Outputs(
            boxes=jnp.broadcast_to(scene.boxes[:, None], (*shares.shape, 4)),
            box_logits=log_shares,
            word_logits=nn.logsumexp(log_shares[:, :, None] + doubt, -1),
            fusion=nn.Dense(self.width)(shares @ scene.candidates),
            text=(embedded * mask).sum(2) / mask.sum(2).clip(1),
            attention=shares,
        )


def _roll(x: Float[Array, "P Q L C"], places: int) -> Float[Array, "P Q L C"]:
    """Moves the words along, filling with zeros."""
    return jax.lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 0), (places, -places, 0), (0, 0, 0)])
