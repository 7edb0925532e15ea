"""The paper's network as a model family: it reads pixels, and answers on a grid of cells."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from crec_jax.devices import compute_dtype
from crec_jax.models.backbone import CspDarkNet, trunk_layers
from crec_jax.models.binding import Design
from crec_jax.models.crec import CRec
from crec_jax.models.localization import grid_loss
from crec_jax.models.outputs import Outputs
from crec_jax.pretrained import cspdarknet, word_vectors
from crec_jax.weights import Variables
from input_pipeline.errors import InputError
from input_pipeline.files import write_atomically
from input_pipeline.pixels import PixelFeaturizer
from input_pipeline.records import Photo, Record
from input_pipeline.text import Words
from input_pipeline.vocabulary import Vocabulary, words_of

_VOCABULARY = "vocabulary.json"


@dataclasses.dataclass
class CRecFamily:
    """See `crec_jax.families.protocol.Family`."""

    config: ConfigDict
    vocabulary: Vocabulary
    word_width: int
    _vectors: dict[str, np.ndarray] | None = None

    @classmethod
    def create(cls, config: ConfigDict, records: Sequence[Record], parent: Self | None) -> Self:
        """Builds the vocabulary. A parent's words keep their numbers, and so their vectors."""
        _check_sizes(config)
        source, words = config.model.word_vectors, words_of(records)
        if parent:
            new = words if source == "learned" else []
            return cls(config, Vocabulary(parent.vocabulary.words + new), parent.word_width)
        _check_pretrained(config.model)
        if source == "learned":
            family = cls(config, Vocabulary(words), config.model.word_width)
        else:
            vectors = word_vectors.read_word_vectors(source, words)
            family = cls(config, Vocabulary(vectors), len(next(iter(vectors.values()))), vectors)
        _ = family._backbone  # Refuses a wrong file now, before anything compiles.
        return family

    @classmethod
    def load(cls, config: ConfigDict, directory: epath.Path) -> Self:
        """Reads the vocabulary."""
        stored = json.loads((directory / _VOCABULARY).read_bytes())
        return cls(config, Vocabulary(stored["words"]), stored["width"])

    def save(self, directory: epath.Path) -> None:
        """Writes the vocabulary."""
        stored = {"width": self.word_width, "words": self.vocabulary.words}
        write_atomically(directory / _VOCABULARY, json.dumps(stored))

    @functools.cached_property
    def model(self) -> CRec:
        """The network, with the config's values as plain fields."""
        fields = self.config.model.to_dict()
        names = {field.name for field in dataclasses.fields(CRec)} & set(fields) - {"word_width"}
        return CRec(
            **{name: fields[name] for name in names},
            vocabulary_size=len(self.vocabulary),
            word_width=self.word_width,
            dtype=compute_dtype(self.config.dtype),
            design=Design.of(self.config.binding),
        )

    @functools.cached_property
    def featurizer(self) -> PixelFeaturizer:
        """Letterboxes photos and numbers words."""
        data, binds = self.config.data, self.config.binding.kind != "none"
        return PixelFeaturizer(
            self.vocabulary, data.image_size, data.max_words, data.min_scale, data.flip, binds
        )

    @property
    def frozen(self) -> tuple[str, ...]:
        """The backbone's trunk and pretrained word vectors, as the config says."""
        model = self.config.model
        trunk = trunk_layers(len(model.backbone_depths)) if model.freeze_backbone else []
        words = [] if model.word_vectors == "learned" else ["text/words"]
        return (*(f"backbone/{layer}" for layer in trunk), *words)

    def prepare(
        self, photos: Sequence[Photo], queries: Sequence[Words], store: bool = True
    ) -> None:
        """This family caches nothing."""

    def load_pretrained(self, variables: Variables) -> Variables:
        """Puts in the backbone's weights and the word vectors that the config names."""
        _check_pretrained(self.config.model)
        for collection, weights in self._backbone.items():
            variables[collection]["backbone"] = weights
        if (source := self.config.model.word_vectors) != "learned":
            vectors = self._vectors or word_vectors.read_word_vectors(source, self.vocabulary.words)
            rows = [
                np.zeros(self.word_width, np.float32),
                *(vectors[word] for word in self.vocabulary.words),
            ]
            variables["params"]["text"]["words"]["embedding"] = np.stack(rows)
        return variables

    def localization_loss(
        self, outputs: Outputs, box: Float[Array, "P Q 4"], has_box: Bool[Array, "P Q"]
    ) -> tuple[Float[Array, "P Q"], Float[Array, "P Q"]]:
        """GIoU on the assigned cells and cross-entropy on all, over the assigned cells."""
        assert outputs.regions is not None
        return grid_loss(outputs.boxes, outputs.box_logits, outputs.regions, box, has_box)

    @functools.cached_property
    def _backbone(self) -> Variables:
        model = self.config.model
        if not model.backbone_weights:
            return {}
        backbone = CspDarkNet(model.backbone_widths, model.backbone_depths, frozen=False)
        shapes = jax.eval_shape(
            lambda: backbone.init(jax.random.key(0), jnp.zeros((1, 64, 64, 3)), False)
        )
        return cspdarknet.import_backbone(model.backbone_weights, shapes)


def _check_sizes(config: ConfigDict) -> None:
    model, stride = config.model, 2 ** len(config.model.backbone_widths)
    if not model.scales <= len(model.backbone_depths) == len(model.backbone_widths) - 1:
        raise InputError(
            f"config.model.backbone_depths needs at least {model.scales} stages, and "
            "config.model.backbone_widths one entry more, for the stem."
        )
    multiples = {
        "data.image_size": (config.data.image_size, stride),
        "model.width": (model.width, 2),
        "model.text_width": (model.text_width, model.text_heads),
    }
    for key, (value, factor) in multiples.items():
        if value % factor:
            raise InputError(f"config.{key} is {value}; it must be a multiple of {factor}.")


def _check_pretrained(model: ConfigDict) -> None:
    """Names every missing file at once."""
    files = {"backbone_weights": cspdarknet.WHERE} if model.backbone_weights else {}
    if model.word_vectors != "learned" and not word_vectors.is_bert(model.word_vectors):
        files["word_vectors"] = word_vectors.WHERE
    missing = [
        f"\n  {model[key]}: give its path as --config.model.{key}=FILE. {where}"
        for key, where in files.items()
        if not epath.Path(model[key]).expanduser().is_file()
    ]
    if missing:
        raise InputError("Pretrained files are missing:" + "".join(missing))
    if model.freeze_backbone and not model.backbone_weights:
        raise InputError(
            "The backbone would be frozen at random weights. Give "
            "--config.model.backbone_weights=FILE, or train it from scratch with "
            "--config.model.freeze_backbone=False."
        )
