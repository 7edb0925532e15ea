"""The paper's network as a model family: its vocabulary, featurizer, published weights and loss."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Self

import numpy as np
from etils import epath
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from crec_jax.devices import compute_dtype
from crec_jax.models.backbones import Backbone
from crec_jax.models.backbones.owlvit import OwlVit
from crec_jax.models.binding import Design
from crec_jax.models.cached_backbone import DetectionFeaturizer, FrozenTower
from crec_jax.models.crec import CRec
from crec_jax.models.localization import grid_loss
from crec_jax.models.outputs import Outputs
from crec_jax.models.parts import build_part
from crec_jax.pretrained import word_vectors
from crec_jax.weights import Variables
from input_pipeline.errors import InputError
from input_pipeline.featurizer import Featurizer
from input_pipeline.files import write_atomically
from input_pipeline.pixels import PixelFeaturizer
from input_pipeline.records import Photo, Record
from input_pipeline.text import Words
from input_pipeline.vocabulary import Vocabulary, words_of

_VOCABULARY = "vocabulary.json"


@dataclasses.dataclass
class CRecFamily:
    """The "grid" family. `crec_jax.models.interface.Family` documents the methods' arguments."""

    config: ConfigDict
    vocabulary: Vocabulary
    word_width: int
    # The published weights. `create` reads them, so that a wrong file is refused before compiling.
    _backbone: Variables = dataclasses.field(default_factory=dict)
    _vectors: np.ndarray | None = None

    gives_several = False

    @classmethod
    def create(cls, config: ConfigDict, records: Sequence[Record], parent: Self | None) -> Self:
        """Builds the vocabulary. A parent's words keep their ids, and so their vectors."""
        _check_cache(config)
        _check_sizes(config)
        source, words = config.model.word_vectors, words_of(records)
        if parent:
            new = words if source == "learned" else []
            return cls(config, Vocabulary(parent.vocabulary.words + new), parent.word_width)
        backbone = _pretrained_backbone(config.model)
        if source == "learned":
            return cls(config, Vocabulary(words), config.model.word_width, backbone)
        vectors = word_vectors.read_word_vectors(source, words)
        table = np.pad(np.stack(list(vectors.values())), [(1, 0), (0, 0)])
        return cls(config, Vocabulary(vectors), table.shape[1], backbone, table)

    @classmethod
    def load(cls, config: ConfigDict, directory: epath.Path) -> Self:
        """Reads the vocabulary. A run whose fusion this code lacks is refused."""
        build_part("fusion", config.model)
        stored = json.loads((directory / _VOCABULARY).read_bytes())
        return cls(config, Vocabulary(stored["words"]), stored["width"])

    def save(self, directory: epath.Path) -> None:
        """Writes the vocabulary."""
        stored = {"width": self.word_width, "words": self.vocabulary.words}
        write_atomically(directory / _VOCABULARY, json.dumps(stored))

    @functools.cached_property
    def model(self) -> CRec:
        """The network, with the config's values as plain fields."""
        model = self.config.model
        fields = {f.name: model[f.name] for f in dataclasses.fields(CRec) if f.name in model}
        fields.update(backbone=build_part("backbone", model), word_width=self.word_width)
        fields.update(daf=build_part("fusion", model))
        if model.detector_evidence:
            _check_alignment(fields["backbone"], self.word_width)
        return CRec(
            **fields,
            vocabulary_size=len(self.vocabulary),
            dtype=compute_dtype(self.config.dtype),
            design=Design.of(self.config.binding),
        )

    @functools.cached_property
    def detections(self) -> FrozenTower | None:
        """The frozen backbone with its feature cache, if the config asks for one."""
        config = self.config
        if not config.model.cache_features:
            return None
        return FrozenTower(config.model.backbone_weights, config.data.image_size, config.dtype)

    @functools.cached_property
    def featurizer(self) -> Featurizer:
        """Turns words into ids, and letterboxes photos or reads their cached features."""
        data, binds = self.config.data, self.config.binding.kind != "none"
        shared = self.vocabulary, data.image_size, data.max_words, data.min_scale, data.flip
        if self.detections:
            return DetectionFeaturizer(*shared, photos=self.detections.photos)
        return PixelFeaturizer(*shared, binds)

    @property
    def training_featurizer(self) -> Featurizer:
        """The same featurizer, since training and evaluation use the same shapes."""
        return self.featurizer

    @property
    def frozen(self) -> tuple[str, ...]:
        """The paths of the backbone's trunk and the word vectors, if the config freezes them."""
        words = [] if self.config.model.word_vectors == "learned" else ["text/words"]
        return (*(f"backbone/{path}" for path in self.model.backbone.frozen_paths), *words)

    def prepare(
        self, photos: Sequence[Photo], queries: Sequence[Words], store: bool = True
    ) -> None:
        """Encodes the photos that are not yet in the feature cache, if the config uses one."""
        if self.detections:
            self.detections.prepare(photos, store)

    def load_pretrained(self, variables: Variables) -> Variables:
        """Replaces the backbone's weights and the word vectors with those that the config names."""
        for collection, weights in self._backbone.items():
            variables[collection]["backbone"] = weights
        if self._vectors is not None:
            variables["params"]["text"]["words"]["embedding"] = self._vectors
        return variables

    def localization_loss(
        self, outputs: Outputs, boxes: Float[Array, "P Q K 4"], has_box: Bool[Array, "P Q"]
    ) -> tuple[Float[Array, "P Q"], Float[Array, "P Q"]]:
        """Returns `grid_loss` for each query's first box."""
        assert outputs.regions is not None
        return grid_loss(
            outputs.boxes, outputs.box_logits, outputs.regions, boxes[:, :, 0], has_box
        )


def _check_sizes(config: ConfigDict) -> None:
    model, backbone = config.model, build_part("backbone", config.model)
    build_part("fusion", model)
    multiples = {
        "data.image_size": (config.data.image_size, backbone.strides[-1]),
        "model.width": (model.width, 2),
        "model.text_width": (model.text_width, model.text_heads),
    }
    for key, (value, factor) in multiples.items():
        if value % factor:
            raise InputError(f"config.{key} is {value}; it must be a multiple of {factor}.")
    if isinstance(backbone, OwlVit):
        side, largest = config.data.image_size, backbone.tower.grid * backbone.tower.patch
        if side > largest:
            raise InputError(
                f"config.data.image_size is {side}; this backbone takes {largest} at most."
            )


def _check_alignment(backbone: Backbone, word_width: int) -> None:
    if not isinstance(backbone, OwlVit) or word_width != backbone.tower.text_width:
        raise InputError(
            "config.model.detector_evidence needs the owlvit backbone, and word vectors as wide as "
            "its own. Give --config.model.detector_evidence=False to use others."
        )


def _check_cache(config: ConfigDict) -> None:
    model = config.model
    needs = {
        "model.backbone=owlvit": model.backbone == "owlvit",
        "model.freeze_backbone=True": model.freeze_backbone,
        "binding.kind=none": config.binding.kind == "none",
    }
    if model.cache_features and (unmet := [key for key, is_met in needs.items() if not is_met]):
        raise InputError(
            f"Cached features need config.{unmet[0]}. Give --config.model.cache_features=False to "
            "run the backbone in every step."
        )


def _pretrained_backbone(model: ConfigDict) -> Variables:
    """Reads the backbone's weights. Its error also names missing word vectors, to save a retry."""
    backbone, missing = build_part("backbone", model), word_vectors.missing(model.word_vectors)
    try:
        weights = backbone.pretrained()
    except InputError as error:
        raise InputError(f"{error}\n{missing}".strip()) from error
    if missing:
        raise InputError(missing)
    if backbone.frozen_paths and not weights:
        raise InputError(
            "The backbone would be frozen at random weights. Give "
            "--config.model.backbone_weights=FILE, or train it from scratch with "
            "--config.model.freeze_backbone=False."
        )
    return weights
