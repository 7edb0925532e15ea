"""The C-REC network (Yu and Li 2024), at any size. `outputs.py` explains the axis names."""

from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, DTypeLike, Float, Int

from crec_jax.models.backbones import Backbone
from crec_jax.models.backbones.cspdarknet import CspDarkNet
from crec_jax.models.binding import Binding, Design, bind_query, cells_on_photo, map_to_bind
from crec_jax.models.extensions import DetectorEvidence, WordEvidence, WordHead
from crec_jax.models.fusions import Fusion, mean_over_words
from crec_jax.models.fusions.parallel import Parallel
from crec_jax.models.heads import BoxHead, CounterfactualHead, decode_grid
from crec_jax.models.language import TextEncoder
from crec_jax.models.layers import ConvUnit
from crec_jax.models.neck import EarlyFusion, Neck
from crec_jax.models.outputs import Outputs


class PhotoFeatures(NamedTuple):
    """What the network computes once for each photo. The paper's model has only `maps`."""

    maps: list[Float[Array, "P H W C"]]  # The projected image features, finest scale first.
    # A detector's box for each coarsest cell, as the tx, ty, tw and th that the box head corrects.
    box_priors: Float[Array, "P H W 4"] | None = None
    # A detector's text-aligned embeddings at the finest scale, for `DetectorEvidence`.
    patch_embeddings: Float[Array, "P H W D"] | None = None
    # For the binding module: which cells of its map show the photo, and not the padding.
    is_on_photo: Bool[Array, "P H W"] | None = None


class CRec(nn.Module):
    """Finds the box that a query describes, and tells whether the query is counterfactual.

    `encode_photos` runs once for each photo, and `answer` for all of its queries. The defaults are
    the paper's sizes. Most fields are keys of `config.model`, which `configs/crec.py` explains.
    """

    backbone: Backbone = CspDarkNet()
    daf: Fusion = Parallel()  # Dual-branch attentive fusion.
    vocabulary_size: int = 10_000  # Token 0 is padding, or an unknown word.
    word_width: int = 300
    text_width: int = 512
    text_heads: int = 8
    dropout: float = 0.1
    width: int = 512
    counterfactual_hidden: int = 64
    dtype: DTypeLike = jnp.float32  # Of the activations. Parameters and outputs are float32.

    # The optional parts, none of which is in the paper.
    word_evidence: bool = False
    detector_evidence: bool = False
    word_head: bool = False
    design: Design | None = None  # The design of TransBind's binding module.

    def setup(self) -> None:
        # These attributes' names are the parameter paths in checkpoints.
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
        self.box_head = BoxHead()
        self.counterfactual_head = CounterfactualHead(self.counterfactual_hidden)
        self.contrast = nn.Dense(self.text_width)

        # These names are paths in stored checkpoints.
        self.evidence = WordEvidence() if self.word_evidence else None
        self.detected = DetectorEvidence(self.width) if self.detector_evidence else None
        self.blame = WordHead(self.counterfactual_hidden) if self.word_head else None
        self.binding = Binding(self.design) if self.design else None

    def __call__(
        self, photo: Mapping[str, Array], query: Mapping[str, Array], train: bool = False
    ) -> Outputs:
        """Runs `encode_photos` and then `answer`, whose arguments it takes."""
        return self.answer(self.encode_photos(photo, train), query, train)

    def encode_photos(self, photo: Mapping[str, Array], train: bool) -> PhotoFeatures:
        """Runs the backbone, and projects each of its scales to the model's width.

        Args:
            photo: The featurizer's arrays for P photos: a uint8 `image`, or cached features.
            train: Whether to use dropout and the batch's own BatchNorm statistics.

        Returns:
            The features that `answer` takes.
        """
        if "image" in photo:
            image = photo["image"].astype(jnp.float32) / 255  # uint8 is cheaper to transfer.
            scales = self.backbone(image.astype(self.dtype), train)
        else:
            scales = self.backbone.from_cache(photo, train)
        scales = [x.astype(self.dtype) for x in scales]
        maps = [project(x, train) for project, x in zip(self.project, scales, strict=True)]
        is_on_photo = None
        if self.design:
            cells = map_to_bind(self.design, maps).shape[1]
            is_on_photo = cells_on_photo(photo["extent"], photo["image"].shape[1], cells)
        return PhotoFeatures(
            maps,
            box_priors=scales[-1][..., -4:] if self.backbone.gives_boxes else None,
            patch_embeddings=scales[0][..., : self.word_width] if self.detected else None,
            is_on_photo=is_on_photo,
        )

    def embed_queries(self, query: Mapping[str, Array], train: bool) -> Float[Array, "*B C"]:
        """Returns the text feature F_t alone, as the contrastive loss needs it for negatives."""
        return self.text(query["tokens"], query["word_mask"], train).astype(jnp.float32)

    def answer(self, features: PhotoFeatures, query: Mapping[str, Array], train: bool) -> Outputs:
        """Runs everything that depends on the query.

        Args:
            features: What `encode_photos` gave for P photos.
            query: `tokens` and `word_mask`, each of shape P x Q x L.
            train: Whether to use dropout and the batch's own BatchNorm statistics.

        Returns:
            The boxes and the counterfactual logits for the P x Q queries.
        """
        tokens, word_mask = query["tokens"], query["word_mask"]

        # Text: the query gives F_t, and each of its words in turn gives the attribute feature F_a.
        sentence = self.text(tokens, word_mask, train)
        words = self.text(tokens[..., None], word_mask[..., None], train)
        text, words, streams = self._bind(features, sentence, words)

        # Early fusion multiplies each scale by F_t, and the neck merges the scales into one grid.
        maps = [fuse(x, text, train) for fuse, x in zip(self.early, features.maps, strict=True)]
        grid = self.neck(maps, train)

        # Dual-branch attentive fusion (Eq. 2-5) gives the fusion feature F_f for each head.
        cells = grid.reshape(*text.shape[:2], -1, self.width)
        fused = self.daf(cells, text, words, word_mask, train)

        # The box head predicts a box for each cell, and the counterfactual head scores each word.
        raw_boxes = self.box_head(fused.for_box.reshape(grid.shape), train, features.box_priors)
        boxes, box_logits, regions = decode_grid(raw_boxes, self.backbone.strides[-1])
        pooled = self._add_evidence(
            fused.for_words, features, tokens, words, boxes, box_logits, train
        )
        return Outputs(
            boxes=boxes,
            box_logits=box_logits,
            word_logits=self.counterfactual_head(pooled),
            fusion=self.contrast(mean_over_words(fused.for_words, word_mask).astype(jnp.float32)),
            text=sentence.astype(jnp.float32),
            attention=fused.attention,
            regions=regions,
            streams=streams,
            blame_logits=self._attribute_words(pooled, features, words, text, box_logits),
        )

    # The methods below are not in the paper. Each does nothing unless its part is turned on.

    def _bind(
        self, features: PhotoFeatures, text: Float[Array, "P Q D"], words: Float[Array, "P Q L D"]
    ) -> tuple[Array, Array, Array | None]:
        """Lets F_t and F_a attend to the photo through TransBind's module, and adds its streams."""
        if not self.binding:
            return text, words, None
        cells = map_to_bind(self.binding.design, features.maps)
        return bind_query(self.binding, cells, features.is_on_photo, text, words)

    def _add_evidence(
        self,
        pooled: Float[Array, "P Q L C"],
        features: PhotoFeatures,
        tokens: Int[Array, "P Q L"],
        words: Float[Array, "P Q L D"],
        boxes: Float[Array, "P Q N 4"],
        box_logits: Float[Array, "P Q N"],
        train: bool,
    ) -> Float[Array, "P Q L C"]:
        """Adds each word's own similarity with the photo to the counterfactual head's input."""
        # The counterfactual loss must not move the box, but attributions need the whole gradient.
        box_logits = jax.lax.stop_gradient(box_logits) if train else box_logits
        if self.evidence:
            pooled += self.evidence(features.maps[-1], words, box_logits)
        if self.detected:
            assert features.patch_embeddings is not None
            vectors = jnp.take(self.text.variables["params"]["words"]["embedding"], tokens, 0)
            in_patches = boxes / self.backbone.strides[0]
            pooled += self.detected(features.patch_embeddings, vectors, in_patches, box_logits)
        return pooled

    def _attribute_words(
        self,
        pooled: Float[Array, "P Q L C"],
        features: PhotoFeatures,
        words: Float[Array, "P Q L D"],
        text: Float[Array, "P Q D"],
        box_logits: Float[Array, "P Q N"],
    ) -> Float[Array, "P Q L"] | None:
        """Scores each word as the wrong one, with the word head."""
        if not self.blame:
            return None
        return self.blame(pooled, features.maps[-1], words, text, box_logits)
