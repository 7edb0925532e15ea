"""The C-REC network, at any size."""

from collections.abc import Mapping, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from crec_jax.models.backbones import Backbone
from crec_jax.models.binding import Binding, Design, bind_query, with_coverage
from crec_jax.models.convolution import Maps
from crec_jax.models.fusion import DualBranchFusion, mean_over_words
from crec_jax.models.heads import (
    BoxHead,
    CounterfactualHead,
    DetectorEvidence,
    WordEvidence,
    WordHead,
    decode_grid,
)
from crec_jax.models.language import TextEncoder
from crec_jax.models.layers import ConvUnit
from crec_jax.models.neck import EarlyFusion, Neck
from crec_jax.models.outputs import Outputs


class CRec(nn.Module):
    """`encode_photos` runs once per photo; `answer` runs for each of its queries."""

    backbone: Backbone
    vocabulary_size: int
    word_width: int
    text_width: int
    text_heads: int
    dropout: float
    width: int
    attention: str
    attention_dropout: float
    fusion: str
    alpha_box: float
    alpha_counterfactual: float
    counterfactual_hidden: int
    word_evidence: bool
    word_head: bool
    dtype: jnp.dtype
    design: Design | None = None  # Of the binding module.
    detector_evidence: bool = False

    def setup(self) -> None:
        self.project = [ConvUnit(self.width) for _ in self.backbone.strides]
        self.text = TextEncoder(
            self.vocabulary_size,
            self.word_width,
            self.text_width,
            self.text_heads,
            self.dropout,
            self.dtype,
        )
        self.early = [EarlyFusion() for _ in self.backbone.strides]
        self.neck = Neck(self.width)
        self.daf = DualBranchFusion(
            self.attention,
            self.fusion,
            self.alpha_box,
            self.alpha_counterfactual,
            self.attention_dropout,
        )
        self.box_head = BoxHead()
        self.counterfactual_head = CounterfactualHead(self.counterfactual_hidden)
        self.evidence = WordEvidence() if self.word_evidence else None
        self.detected = DetectorEvidence(self.width) if self.detector_evidence else None
        self.blame = WordHead(self.counterfactual_hidden) if self.word_head else None
        self.contrast = nn.Dense(self.text_width)
        self.binding = Binding(self.design) if self.design else None

    def __call__(
        self, photo: Mapping[str, Array], query: Mapping[str, Array], train: bool = False
    ) -> Outputs:
        """The answers to P x Q queries about P photos."""
        return self.answer(self.encode_photos(photo, train), query, train)

    def encode_photos(self, photo: Mapping[str, Array], train: bool) -> list[Maps]:
        """The backbone, and the photo's side of early fusion."""
        if "image" in photo:
            image = photo["image"].astype(jnp.float32) / 255  # It travels as uint8, in fewer bytes.
            given = self.backbone(image.astype(self.dtype), train)
        else:
            given = self.backbone.from_cache(photo, train)
        given = [x.astype(self.dtype) for x in given]
        maps = [project(x, train) for project, x in zip(self.project, given, strict=True)]
        if self.binding:
            maps = with_coverage(maps, photo)
        if self.detected:
            maps[0] = jnp.concatenate([given[0][..., : self.word_width], maps[0]], -1)
        if self.backbone.gives_boxes:
            maps[-1] = jnp.concatenate([maps[-1], given[-1][..., -4:]], -1)
        return maps

    def embed_queries(self, query: Mapping[str, Array], train: bool) -> Float[Array, "*B C"]:
        """F_t."""
        return self.text(query["tokens"], query["word_mask"], train).astype(jnp.float32)

    def answer(self, features: Sequence[Maps], query: Mapping[str, Array], train: bool) -> Outputs:
        """Everything that depends on the query."""
        tokens, word_mask = query["tokens"], query["word_mask"]
        text = self.text(tokens, word_mask, train)
        words = self.text(tokens[..., None], word_mask[..., None], train)  # F_a, for every word.
        unbound, streams, start = text, None, None
        if self.backbone.gives_boxes:
            features, start = [*features[:-1], features[-1][..., :-4]], features[-1][..., -4:]
        if self.detected:
            patches, finest = jnp.split(features[0], [self.word_width], -1)
            features = [finest, *features[1:]]
        if self.binding:
            features, text, words, streams = bind_query(self.binding, features, text, words)
        maps = [fuse(x, text, train) for fuse, x in zip(self.early, features, strict=True)]
        grid = self.neck(maps, train)
        fused = self.daf(
            grid.reshape(*text.shape[:2], -1, self.width), text, words, word_mask, train
        )
        raw = self.box_head(fused.for_box.reshape(grid.shape), train)
        if start is not None:
            raw += jnp.pad(start[:, None], [(0, 0)] * 4 + [(0, 1)])  # The confidence has none.
        boxes, box_logits, cells = decode_grid(raw, self.backbone.strides[-1])
        for_words, blame = fused.for_words, None
        # The verdict's loss must not move the box, but attributions need the whole gradient.
        chosen = jax.lax.stop_gradient(box_logits) if train else box_logits
        if self.evidence:
            for_words += self.evidence(features[-1], words, chosen)
        if self.detected:
            vectors = jnp.take(self.text.variables["params"]["words"]["embedding"], tokens, 0)
            for_words += self.detected(patches, vectors, boxes / self.backbone.strides[0], chosen)
        if self.blame:
            blame = self.blame(for_words, features[-1], words, text, box_logits)
        return Outputs(
            boxes=boxes,
            box_logits=box_logits,
            word_logits=self.counterfactual_head(for_words),
            fusion=self.contrast(mean_over_words(fused.for_words, word_mask).astype(jnp.float32)),
            text=unbound.astype(jnp.float32),
            attention=fused.attention,
            regions=cells,
            streams=streams,
            blame_logits=blame,
        )
