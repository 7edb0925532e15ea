"""The trained network, which scores candidate boxes against a query on frozen features.

`candidates` names the axes. Each layer's `name` is its path in stored checkpoints.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from crec_jax.models.outputs import Outputs
from crec_jax.photos import layers, score_fusion, similarities
from crec_jax.photos.candidates import ENCODERS, CandidateEncoder, Candidates
from crec_jax.photos.chunk_map import ChunkMap
from crec_jax.photos.distractors import DistractorNouns
from crec_jax.photos.layers import Inputs
from crec_jax.photos.proposer import Proposer, propose
from crec_jax.photos.similarities import Similarity, TextLogits

# These parameters are computed from the training data once, and are not trained.
FROZEN = ("centres", "scene/centres", "photo_centre", "chunk_map", "rivals")

_WORD_GAIN = 20  # Centred embeddings have length 1, and a dense layer wants entries of about 1.
_NOUN_DROPOUT = 0.35  # The further chance that training hides a chunk's last word.
_LOGIT_NOISE = 1.2  # The standard deviation of the noise on OWL-ViT's logits in training.
_SCALE_JITTER = 0.35  # The same for the logarithm of the factor on its cosines.
_NUM_RELATION_FEATURES = 3  # Each word picks this many mixtures of the spatial relations.
_DAMPING = 2  # Products of two projections are divided by it, so that they start small.
# A candidate's margin is its score less the best score. The membership head clips it here, reads
# it divided by 4, and adds half of it to the logit.
_MIN_MARGIN, _MARGIN_INPUT_DIVISOR, _MARGIN_LOGIT_DIVISOR = -12, 4, 2


class Text(NamedTuple):
    """A query, as the text encoder gives it."""

    embedded: Float[Array, "P Q L C"]  # Each word without its context.
    words: Float[Array, "P Q L C"]  # Each word in its context.
    sentence: Float[Array, "P Q 1 C"]
    mask: Bool[Array, "P Q L 1"]


class Scored(NamedTuple):
    """The text branch's view of the candidates."""

    matches: Float[Array, "P Q L N C"]  # An embedding of each word and candidate.
    word_scores: Float[Array, "P Q L N"]  # What each word adds to each candidate's score.
    states: Float[Array, "P Q N C"]  # Each candidate, after the relation layers.
    scores: Float[Array, "P Q N"]
    log_attention: Float[Array, "P Q N"]  # The log-softmax of the scores.
    attention: Float[Array, "P Q N"]


class Head(nn.Module):
    """The `photos` preset's network. `crec_jax.models.interface` describes its three methods.

    Attributes:
        num_candidates: How many of the likeliest objects are candidates for every query.
        num_proposals: How many further candidates are proposed for each query.
        width: The size of a word's or a candidate's features.
        pair_width: The size of the features of a pair of a word and a candidate.
        num_layers: The number of relation layers.
        dropout: The dropout rate on the candidates' frozen embeddings.
        word_dropout: The dropout rate on whole words, and on their features.
        alpha: The weight of the text branch in the counterfactual head (Eq. 5).
        num_tuned: The number of nouns that have a fine-tuned offset.
    """

    num_candidates: int
    num_proposals: int
    width: int
    pair_width: int
    num_layers: int
    dropout: float
    word_dropout: float
    alpha: float
    num_tuned: int = 0

    def setup(self) -> None:
        self.centres = layers.MeanCentring()
        self.embed = nn.Dense(self.width)

    def __call__(self, photo: Inputs, query: Inputs, train: bool = False) -> Outputs:
        """Runs `encode_photos` and then `answer`."""
        return self.answer(self.encode_photos(photo, train), query, train)

    def encode_photos(self, photo: Inputs, train: bool) -> Inputs:
        """Passes on the frozen encoders' features, with OWL-ViT's embeddings as float32."""
        return photo | {"owlvit": photo["owlvit"].astype(jnp.float32)}

    def embed_queries(self, query: Inputs, train: bool) -> Float[Array, "*B C"]:
        """Returns the mean of each query's word embeddings, for the contrastive loss."""
        mask, (owlvit, _) = query["is_word"][..., None], self._centred_words(query)
        return self.embed(_WORD_GAIN * (owlvit * mask).sum(-2) / mask.sum(-2).clip(1))

    @nn.compact
    def answer(self, photo: Inputs, query: Inputs, train: bool) -> Outputs:
        """Picks a box for each query, and checks each of its words against that box.

        Args:
            photo: The result of `encode_photos`, for P photos.
            query: The featurizer's arrays, for P x Q queries. Under "proposed", they may give the
                detections to use in place of the proposer's choice.
            train: Whether to apply dropout and noise.

        Returns:
            The candidate boxes with their logits, and a counterfactual logit for each word.
        """
        # 1. Encode each word in its context.
        text = self._encode_text(query, train)

        # 2. Add the detections that fit the query's subject to the photo's likeliest objects.
        logits = self._detect(photo, query)
        proposal_scores, proposed = self._propose(photo, query, logits, text)
        encoder = CandidateEncoder(self.num_candidates, self.width, self.dropout, name="scene")
        candidates = encoder(photo, proposed, train)

        # 3. Compute the frozen encoders' similarities between each word and each candidate.
        chunks = self._embed_chunks(query)
        features = self._similarity_features(photo, query, candidates, logits, chunks, train)
        features += self._relation_features(photo, candidates, logits, text)

        # 4. The text branch scores the candidates, and marks every one that fits the query.
        prior = jnp.take_along_axis(proposal_scores, candidates.detection, -1)
        scored = self._score_candidates(features, text, candidates, prior)
        member_logits = self._member_logits(scored, candidates)

        # 5. Fuse both scores and, for a bare noun phrase, the encoders' zero-shot distribution.
        zero_shot = score_fusion.zero_shot(prior, logits.chunks, chunks, candidates, query)
        fused = score_fusion.with_members(scored.attention, member_logits)
        fused = score_fusion.with_zero_shot(fused, zero_shot, candidates, query)

        # 6. The attribute branch and the counterfactual head check each word.
        outputs = self._outputs(fused, self._check_words(scored, text), scored, text, candidates)
        return outputs._replace(
            member_logits=member_logits, proposals=(photo["boxes"], proposal_scores)
        )

    @nn.nowrap
    def _centred_words(self, query: Inputs) -> list[Array]:
        """Returns OWL-ViT's and SigLIP's centred embeddings of each word."""
        return self.centres({name: query[name] for name in ENCODERS})

    @nn.nowrap
    def _encode_text(self, query: Inputs, train: bool) -> Text:
        mask, (owlvit, _) = query["is_word"][..., None], self._centred_words(query)
        embedded = self.embed(_WORD_GAIN * owlvit)
        # Hiding whole words teaches the head to rely on the similarity features, which are all
        # that it has for a word that was not in the training data.
        x = nn.Dropout(self.word_dropout, (-1,), deterministic=not train)(embedded)
        x = nn.Dropout(self.word_dropout, deterministic=not train)(x)
        words = layers.WordContext(name="Context_0")(self._mark_chunks(x, query, train), mask)
        weights = nn.softmax(nn.Dense(1, name="Dense_0")(words), 2, where=mask)
        return Text(embedded, words, (weights * words).sum(2, keepdims=True), mask)

    @nn.nowrap
    def _mark_chunks(
        self, x: Float[Array, "P Q L C"], query: Inputs, train: bool
    ) -> Float[Array, "P Q L C"]:
        """Adds embeddings for being outside every chunk, in the first, and a chunk's last word."""
        number = query["chunk_number"]
        is_last = number != layers.shift_words(number[..., None].astype(jnp.float32), -1)[..., 0]
        roles = jnp.stack([number == 0, number == 1, is_last & (number > 0)], -1)
        # Nouns are hidden more often, or each would come to mean only what it did in training.
        dropped = nn.Dropout(_NOUN_DROPOUT, (-1,), deterministic=not train)(x)
        x = jnp.where(roles[..., 2:], dropped, x)
        return x + nn.Dense(self.width, name="roles")(roles.astype(jnp.float32))

    @nn.nowrap
    def _detect(self, photo: Inputs, query: Inputs) -> TextLogits:
        """Computes OWL-ViT's logits for each word and its chunk, with any fine-tuned offsets."""
        tune = layers.NounOffsets(self.num_tuned, name="tuning")
        texts = tune(query["owlvit"], query["tuned"]), tune(query["chunk"], query["chunk_tuned"])
        return TextLogits(*(similarities.detector_logits(photo, x) for x in texts))

    @nn.nowrap
    def _propose(
        self, photo: Inputs, query: Inputs, logits: TextLogits, text: Text
    ) -> tuple[Float[Array, "P Q T"], Int[Array, "P Q K"]]:
        """Returns every detection's score, and the detections that become further candidates."""
        is_subject = query["chunk_number"] == 1
        scores = Proposer(name="proposer")(photo, logits, text.words, is_subject, query["is_word"])
        # An ensemble gives all its heads the same proposals, and integrated gradients keep those
        # of the real photo along their whole path.
        if (proposed := query.get("proposed")) is None:
            proposed = propose(scores, photo["boxes"], self.num_candidates, self.num_proposals)
        self.sow("intermediates", "proposed", proposed, reduce_fn=lambda _, latest: latest)
        return scores, proposed

    @nn.nowrap
    def _embed_chunks(self, query: Inputs) -> Float[Array, "P Q L C"]:
        """Approximates SigLIP's embedding of each word's chunk. It is zero outside the chunks."""
        _, siglip = self._centred_words(query)
        number = query["chunk_number"][..., None]
        summed = (number == number.mT).astype(jnp.float32) @ siglip
        return ChunkMap(name="chunk_map")(summed, query["chunk"]) * (number > 0)

    @nn.nowrap
    def _similarity_features(
        self,
        photo: Inputs,
        query: Inputs,
        candidates: Candidates,
        logits: TextLogits,
        chunks: Float[Array, "P Q L C"],
        train: bool,
    ) -> list[Similarity]:
        """Compares each word and its chunk with each candidate, and with the whole photo."""
        mask, (owlvit, siglip) = query["is_word"][..., None], self._centred_words(query)
        [whole] = layers.MeanCentring(name="photo_centre")({"whole": photo["whole"]})
        word_noise, chunk_noise, jitter = self._detector_noise(query) if train else (0.0, 0.0, 1.0)
        owlvit, word_logits = jitter * owlvit, logits.words + word_noise
        features = similarities.of_words(candidates, word_logits, owlvit, siglip, mask)
        features += similarities.of_chunks(candidates, logits.chunks + chunk_noise, chunks)
        in_boxes, in_whole = DistractorNouns(name="rivals")(candidates.siglip, whole[:, None])
        features += similarities.against_distractors([siglip, chunks], candidates.siglip, in_boxes)
        of_photo = similarities.of_photo([siglip, chunks], whole, photo["whole"])
        of_photo += similarities.against_distractors([chunks], whole[:, None], in_whole)
        return features + [jnp.broadcast_to(x, features[0].shape) for x in of_photo]

    @nn.nowrap
    def _detector_noise(self, query: Inputs) -> list[Float[Array, "P Q L 1"]]:
        """Draws noise for OWL-ViT's word and chunk logits, and a factor for its word cosines.

        OWL-ViT made many of the training labels, so without noise it would seem never to be wrong.
        The noise is a random projection of the text, which gives similar texts similar noise. The
        factor is drawn separately, or the head could use it to cancel the noise.
        """
        word, chunk = (self.centres({"owlvit": query[name]})[0] for name in ("owlvit", "chunk"))
        shape = (2, *word.shape[:2], word.shape[-1], 1)
        bias, gain = jax.random.normal(self.make_rng("dropout"), shape)
        noise = [_LOGIT_NOISE * word @ bias, _LOGIT_NOISE * chunk @ bias]
        return [*noise, jnp.exp(_SCALE_JITTER * word @ gain)]

    @nn.nowrap
    def _relation_features(
        self, photo: Inputs, candidates: Candidates, logits: TextLogits, text: Text
    ) -> list[Similarity]:
        """Scores each candidate's position relative to each word's anchor object."""
        relations = similarities.anchor_relations(candidates, logits.chunks, photo["boxes"])
        mixtures = nn.DenseGeneral((_NUM_RELATION_FEATURES, relations.shape[-1]), name="relations")
        return list(jnp.einsum("pqlnk,pqljk->jpqln", relations, mixtures(text.words) / _DAMPING))

    @nn.nowrap
    def _score_candidates(
        self,
        features: list[Similarity],
        text: Text,
        candidates: Candidates,
        prior: Float[Array, "P R N"],
    ) -> Scored:
        """Scores each candidate as the sum of a relational score, its word scores and a prior."""
        matcher = layers.WordMatcher(self.pair_width, name="Matcher_0")
        matches = matcher(features, text.words, candidates.features)
        word_scorer = nn.Dense(1, kernel_init=nn.initializers.zeros, name="Dense_1")
        word_scores = word_scorer(matches)[..., 0] * text.mask
        gates = nn.sigmoid(nn.Dense(self.pair_width, name="Dense_2")(text.words)) * text.mask
        x = nn.Dense(self.width, name="Dense_3")((matches * gates[..., None, :]).sum(2))
        x += candidates.features * nn.Dense(self.width, name="Dense_4")(text.sentence) / _DAMPING
        for index in range(self.num_layers):
            layer = layers.RelationLayer(name=f"Compare_{index}")
            x = layer(x, text.sentence, candidates.relations)
        x = nn.LayerNorm(name="LayerNorm_0")(x)
        scores = nn.Dense(1, name="Dense_5")(x)[..., 0] + word_scores.sum(2) + prior
        log_attention = nn.log_softmax(scores)
        return Scored(matches, word_scores, x, scores, log_attention, jnp.exp(log_attention))

    @nn.nowrap
    def _member_logits(self, scored: Scored, candidates: Candidates) -> Float[Array, "P Q N"]:
        """Gives the log-odds that each candidate is one of the query's objects, for plurals."""
        pooled = score_fusion.pool_overlapping(scored.attention, candidates)
        margin = scored.scores - scored.scores.max(-1, keepdims=True)
        margin = jax.lax.stop_gradient(margin).clip(_MIN_MARGIN)
        ranking = jnp.stack([margin / _MARGIN_INPUT_DIVISOR, jax.lax.stop_gradient(pooled)], -1)
        mlp = layers.Mlp(self.pair_width, 1, name="members")
        logits = mlp(jnp.concatenate([scored.states, ranking], -1))[..., 0]
        return logits + margin / _MARGIN_LOGIT_DIVISOR

    @nn.nowrap
    def _check_words(self, scored: Scored, text: Text) -> Float[Array, "P Q L"]:
        """Gives the log-odds that the query is false, with each word in turn as the attribute."""
        target = (scored.attention[..., None] * scored.states).sum(2)
        return layers.CounterfactualHead(self.alpha, name="Judge_0")(
            scored.matches, scored.word_scores, scored.log_attention, target, text.words, text.mask
        )

    @nn.nowrap
    def _outputs(
        self,
        probabilities: Float[Array, "P Q N"],
        word_logits: Float[Array, "P Q L"],
        scored: Scored,
        text: Text,
        candidates: Candidates,
    ) -> Outputs:
        """Pools the probabilities over overlapping boxes, and adds the contrastive features."""
        pooled = score_fusion.pool_overlapping(probabilities, candidates)
        attended = (scored.attention[..., None] * candidates.features).sum(2)
        return Outputs(
            boxes=jnp.broadcast_to(candidates.boxes, (*pooled.shape, 4)),
            box_logits=score_fusion.log_odds(pooled),
            word_logits=word_logits,
            fusion=nn.Dense(self.width, name="Dense_6")(attended),
            text=(text.embedded * text.mask).sum(2) / text.mask.sum(2).clip(1),
            attention=scored.attention,
        )
