"""The trained part: it weighs each word against each candidate box.

T counts all of a photo's detections; the first N are the candidates. G counts its patches.
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from crec_jax.families.photos import geometry
from crec_jax.models.outputs import Outputs

Inputs = dict[str, Array]

ENCODERS = ("owlvit", "siglip")


class Scene(NamedTuple):
    """A photo, ready for any query."""

    detections: Float[Array, "P C T"]  # Scaled, so that with `bias` they give OWL-ViT's logits.
    bias: Float[Array, "P T"]
    surroundings: Float[Array, "P T 2N"]  # Which detections are inside, then near, a candidate.
    owlvit: Float[Array, "P N C"]
    siglip: Float[Array, "P N C"]
    patches: Float[Array, "P G C"]  # SigLIP's.
    patch_weights: Float[Array, "P N G"]
    objectness: Float[Array, "P N"]
    candidates: Float[Array, "P N C"]
    relations: Float[Array, "P K N N"]
    boxes: Float[Array, "P N 4"]
    agreement: Float[Array, "P N N"]  # Whether one box would pass for the other.


class Centres(nn.Module):
    """Removes what all of an encoder's embeddings share, which is most of their length."""

    names: tuple[str, ...] = ENCODERS

    @nn.compact
    def __call__(self, inputs: Inputs) -> list[Array]:
        centred = []
        for name in self.names:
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
        boxes, objectness = photo["boxes"][:, :count], photo["objectness"][:, :count]
        detections = photo["owlvit"].astype(jnp.float32)
        centres = Centres((*ENCODERS, "patches"), name="centres")
        owlvit, siglip, patches = centres(photo | {"owlvit": detections[:, :count]})
        drop = nn.Dropout(self.dropout, deterministic=not train)
        looks = nn.Dense(self.width)(12 * drop(jnp.concatenate([owlvit, siglip], -1)))
        looks += Mlp(self.width, self.width)(5 * jnp.sqrt(photo["colors"].astype(jnp.float32)))

        pairs = geometry.Pairs(boxes, photo["boxes"])
        inside = pairs.holds**4 * (1 - pairs.iou)
        soundness, voted = _soundness(photo, pairs, inside)
        own = jnp.concatenate([soundness, geometry.describe(boxes)], -1)
        relations = geometry.Pairs(boxes, boxes).relations()
        is_alike = nn.sigmoid(8 * owlvit @ owlvit.swapaxes(1, 2) - 4)
        peers = is_alike * nn.sigmoid(nn.Dense(1)(own)[..., 0] + objectness + 2)[:, None]
        ranks = jnp.log(0.2 + (relations * peers[:, None]).sum(-1)).swapaxes(1, 2) + 1
        place = Mlp(2 * self.width, self.width)(jnp.concatenate([own, ranks], -1))
        candidates = nn.LayerNorm()(looks + 2 * place)

        hidden = nn.relu(nn.Dense(self.width)(jnp.concatenate([candidates / 4, voted, own], -1)))
        refined = geometry.shift(boxes, nn.Dense(4, kernel_init=nn.initializers.zeros)(hidden) / 4)
        return Scene(
            detections=(detections * photo["scale"][..., None]).swapaxes(1, 2),
            bias=photo["shift"] * photo["scale"],
            surroundings=jnp.concatenate([inside, pairs.is_near], 1).swapaxes(1, 2),
            owlvit=owlvit,
            siglip=siglip,
            patches=patches,
            patch_weights=photo["patch_weights"].astype(jnp.float32),
            objectness=objectness,
            candidates=candidates,
            relations=relations,
            boxes=refined,
            agreement=nn.sigmoid(12 * (geometry.Pairs(refined, refined).iou - 0.55)),
        )


def _soundness(
    photo: Inputs, pairs: geometry.Pairs, inside: Float[Array, "P N T"]
) -> tuple[Float[Array, "P N C"], Float[Array, "P N 4"]]:
    """Signs that a candidate is one whole object, and where the other detections would move it.

    OWL-ViT also boxes groups, which hold several large detections, and parts, which lie in one.
    """
    everything, objectness = photo["boxes"], photo["objectness"]
    count = inside.shape[1]
    own, odds = objectness[:, :count], jnp.exp(objectness)[:, None]
    embeddings = photo["owlvit"].astype(jnp.float32)
    likeness = embeddings[:, :count] @ embeddings.swapaxes(1, 2)
    members = inside * pairs.iou * jnp.exp(6 * (likeness - 1))
    around = pairs.is_held**4 * (1 - pairs.iou) * pairs.iou
    masses = [jnp.log((x * odds).sum(-1) + 1e-3) for x in (pairs.iou**4, members, around)]
    signs = [
        own / 2 + 1,
        (own - own.max(-1, keepdims=True)) / 2 + 1,
        jnp.log((pairs.iou**4).sum(-1) + 0.5),
    ]
    signs += [(mass - own) / 2 for mass in masses]
    for x in (photo["shift"][:, :count], photo["scale"][:, :count]):
        signs.append((x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-6))
    votes = pairs.iou**4 * jnp.sqrt(odds) + 1e-12
    goals = votes @ everything / votes.sum(-1, keepdims=True)
    return jnp.stack(signs, -1), 10 * geometry.offsets(everything[:, :count], goals)


class Context(nn.Module):
    """Tells each word its role, from its neighbours and from what comes before and after it."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "P Q L C"], mask: Bool[Array, "P Q L 1"]
    ) -> Float[Array, "P Q L C"]:
        width = x.shape[-1]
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
    maps = jnp.exp(15 * jnp.einsum("pqlc,pgc->pqlg", siglip, scene.patches))
    in_box = functools.partial(jnp.einsum, "png,pqlg->pqln", scene.patch_weights)
    alone = jnp.log(in_box(maps) + 1e-6)
    # Whether a word fits the patches that its neighbour fits: is it the shirt that is blue?
    together = jnp.log(in_box(maps * _roll(maps, -1)) + 1e-6)
    has_next = _roll(mask.astype(jnp.float32), -1)
    with_next = has_next * (together - _roll(alone, -1) - alone)
    cues += [alone, alone - jnp.log(maps.mean(-1, keepdims=True))]
    return [*cues, 2 * with_next, 2 * _roll(with_next, 1)]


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


class Matcher(nn.Module):
    """Weighs the evidence for each word and candidate as that word's role asks."""

    width: int

    @nn.compact
    def __call__(
        self,
        cues: list[Float[Array, "P Q L N"]],
        words: Float[Array, "P Q L C"],
        candidates: Float[Array, "P N C"],
    ) -> Float[Array, "P Q L N C"]:
        size = candidates.shape[-1]
        learnt = jnp.einsum("pqlc,pnc->pqln", nn.Dense(size)(words), candidates) / size**0.5
        seen = nn.Dense(self.width)(jnp.stack([*cues, learnt], -1))
        gain, key, bias = jnp.split(nn.Dense(3 * self.width)(words)[..., None, :] / 2, 3, -1)
        value = nn.Dense(self.width)(candidates)[:, None, None]
        return nn.relu(seen * (1 + gain) + key * value + bias)


class Judge(nn.Module):
    """The counterfactual head: the log-odds that each word, as the attribute, is false."""

    alpha: float

    @nn.compact
    def __call__(
        self,
        matches: Float[Array, "P Q L N C"],
        fit: Float[Array, "P Q L N"],
        log_shares: Float[Array, "P Q N"],
        target: Float[Array, "P Q C"],
        words: Float[Array, "P Q L C"],
        mask: Bool[Array, "P Q L 1"],
    ) -> Float[Array, "P Q L"]:
        width = words.shape[-1]
        # A false word drags the attention to a wrong box, so also ask where the others point.
        without = log_shares[:, :, None] - fit
        views = [jnp.broadcast_to(jnp.exp(log_shares)[:, :, None], fit.shape), nn.softmax(without)]
        found = (jnp.stack(views, -2) @ matches).reshape(*fit.shape[:3], -1)
        fits = [(view * fit).sum(-1) for view in views] + [-nn.logsumexp(without, -1), fit.max(-1)]
        found = jnp.concatenate([found, jnp.stack(fits, -1) / 2], -1)
        attribute = nn.Dense(width)(found)
        local = nn.relu(nn.Dense(width // 4)(found)) * mask
        others = (local.sum(2, keepdims=True) - local) / mask.sum(2, keepdims=True).clip(1)
        attribute += nn.Dense(width)(
            jnp.concatenate([_roll(local, 1), _roll(local, -1), others], -1)
        )
        gain, ask = jnp.split(nn.Dense(2 * width)(words) / 2, 2, -1)
        whole = nn.Dense(width)(target)[:, :, None] * (1 + ask)
        fused = self.alpha * whole + (1 - self.alpha) * attribute * (1 + gain)  # Eq. 5.
        return nn.Dense(1)(nn.relu(fused))[..., 0] - fits[1] / 2


class Head(nn.Module):
    """See `crec_jax.families.protocol.Family.model`."""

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
        mask = query["is_word"][..., None]
        owlvit, siglip = self.centres(query)
        embedded = self.embed(20 * owlvit)
        # Hiding whole words teaches the head to go by the encoders' evidence alone, which is all
        # that it has for a word that training never showed.
        hidden = nn.Dropout(self.word_dropout, (-1,), deterministic=not train)(embedded)
        words = Context()(nn.Dropout(self.word_dropout, deterministic=not train)(hidden), mask)
        sentence = (nn.softmax(nn.Dense(1)(words), 2, where=mask) * words).sum(2, keepdims=True)

        cues = evidence(scene, query["owlvit"].astype(jnp.float32), owlvit, siglip, mask)
        matches = Matcher(self.pair_width)(cues, words, scene.candidates)
        fit = nn.Dense(1, kernel_init=nn.initializers.zeros)(matches)[..., 0] * mask
        roles = nn.sigmoid(nn.Dense(self.pair_width)(words)) * mask
        x = nn.Dense(self.width)((matches * roles[..., None, :]).sum(2))
        x += scene.candidates[:, None] * nn.Dense(self.width)(sentence) / 2
        for _ in range(self.num_layers):
            x = Compare()(x, sentence, scene.relations)
        x = nn.LayerNorm()(x)
        scores = nn.Dense(1)(x)[..., 0] + fit.sum(2) + scene.objectness[:, None] / 2
        log_shares = nn.log_softmax(scores)
        shares = jnp.exp(log_shares)
        target = (shares[..., None] * x).sum(2)
        # Two boxes on one object split its share, and must not lose to a third for that.
        support = 0.9 * shares @ scene.agreement + 0.1 * shares
        return Outputs(
            boxes=jnp.broadcast_to(scene.boxes[:, None], (*shares.shape, 4)),
            box_logits=jnp.log(support + 1e-9) - jnp.log1p(-support),
            word_logits=Judge(self.alpha)(matches, fit, log_shares, target, words, mask),
            fusion=nn.Dense(self.width)(shares @ scene.candidates),
            text=(embedded * mask).sum(2) / mask.sum(2).clip(1),
            attention=shares,
        )


def _roll(x: Float[Array, "P Q L C"], places: int) -> Float[Array, "P Q L C"]:
    """Moves the words along, filling with zeros."""
    return jax.lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 0), (places, -places, 0), (0, 0, 0)])
