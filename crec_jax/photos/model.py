"""The `photos` model family: a trained head that picks among the boxes of frozen encoders."""

import collections
import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from etils import epath
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from crec_jax import memory
from crec_jax.models.outputs import Outputs
from crec_jax.parsing.spelling import singular
from crec_jax.photos import chunk_map, class_names, distractors, texts, version_0_1
from crec_jax.photos.candidates import ENCODERS
from crec_jax.photos.chunks import chunks_of
from crec_jax.photos.detectors import Detector, fit_detectors
from crec_jax.photos.ensemble import Ensemble
from crec_jax.photos.features import Features
from crec_jax.photos.featurizer import CachedFeaturizer
from crec_jax.photos.head import FROZEN, Head
from crec_jax.photos.inspector import Inspector
from crec_jax.photos.layers import l2_normalize
from crec_jax.photos.losses import candidate_loss
from crec_jax.weights import Variables, Weights
from input_pipeline.cache import Cache, content_key
from input_pipeline.errors import InputError
from input_pipeline.files import write_atomically
from input_pipeline.records import Photo, Record, by_photo
from input_pipeline.text import Words, mirror_words

_VOCABULARY = "vocabulary.json"
_DETECTORS = "detectors.safetensors"
_MIN_WORD_COUNT = 3  # Rarer words may well be typos.
_CENTRE_PHOTOS = 300  # The mean image embeddings are estimated on this many photos.
_MAPPED_CHUNKS = 1500  # The chunk map is fitted on this many chunks, since SigLIP is slow on each.
_SAME_MODEL_COSINE = 0.5  # Two different models' embeddings of one word are unrelated.


class _Classes(NamedTuple):
    """The classes that make up one version of the model."""

    head: type[Head]
    features: type[Features]
    featurizer: type[CachedFeaturizer]


@dataclasses.dataclass
class PhotosFamily:
    """The head with the code that feeds it. It implements `crec_jax.models.interface.Family`.

    Attributes:
        config: The run's whole config.
        vocabulary: The words that count as known even if `TextEncoders.can_read` denies it.
        tuned: The nouns that have a fine-tuned offset, in the order of their rows. Classes that
            share a noun, as "red cell" and "white cell" do, each have one too.
        detectors: The detector of each class that fine-tuning saw every instance of.
    """

    config: ConfigDict
    vocabulary: frozenset[str]
    tuned: tuple[str, ...] = ()
    _records: Sequence[Record] = ()
    _stored: epath.Path | None = None  # A workdir that may hold text embeddings.
    detectors: dict[Words, Detector] = dataclasses.field(default_factory=dict)

    frozen = FROZEN

    @classmethod
    def create(cls, config: ConfigDict, records: Sequence[Record], parent: Self | None) -> Self:
        """Builds the family for a new run.

        Args:
            config: The run's config.
            records: The training rows. The common words of the true queries form the vocabulary.
            parent: The family that is fine-tuned, if any. Its vocabulary is extended, and the
                subject of each true query gets an offset. Its detectors are kept.

        Returns:
            The family.

        Raises:
            InputError: The config names other encoders than the parent was trained on.
        """
        queries = {(row.photo, row.query) for row in records if row.box}
        counts = collections.Counter(word for _, query in queries for word in query)
        words = tuple(word for word, count in counts.items() if count >= _MIN_WORD_COUNT)
        if not parent:
            return cls(config, frozenset(words + mirror_words(words)), (), records)
        nouns = class_names.subject_nouns(records) if config.photos.num_proposals else set()
        classes = class_names.labelled_classes(records) if nouns else {}
        uses = collections.Counter(name[-1] for name in classes)
        alike = {" ".join(name) for name in classes if uses[name[-1]] > 1}
        tuned = (*parent.tuned, *sorted((nouns | alike) - set(parent.tuned)))
        vocabulary = parent.vocabulary.union(words, mirror_words(words), nouns, *classes)
        family = cls(config, vocabulary, tuned, records, parent._stored, dict(parent.detectors))
        family.check_encoders(parent.config)
        return family

    @classmethod
    def load(cls, config: ConfigDict, directory: epath.Path) -> Self:
        """Builds the family of an existing run.

        Args:
            config: The run's config.
            directory: The workdir, which holds the vocabulary.

        Returns:
            The family.
        """
        stored = json.loads((directory / _VOCABULARY).read_bytes())
        tuned = tuple(stored.get("tuned", ()))
        detectors = {}
        if names := stored.get("classes"):
            arrays = safetensors.numpy.load((directory / _DETECTORS).read_bytes())
            rows = zip(names, *(arrays[field] for field in Detector._fields), strict=True)
            detectors = {tuple(name): Detector(*fields) for name, *fields in rows}
        return cls(config, frozenset(stored["words"]), tuned, (), directory, detectors)

    def save(self, directory: epath.Path) -> None:
        """Writes the vocabulary, the detectors, and the embeddings that a first prediction needs.

        Args:
            directory: The workdir.
        """
        stored: dict[str, Any] = {"words": sorted(self.vocabulary), "tuned": self.tuned}
        if self.detectors:
            stored["classes"] = list(self.detectors)
            fields = map(np.stack, zip(*self.detectors.values(), strict=True))
            arrays = dict(zip(Detector._fields, fields, strict=True))
            write_atomically(directory / _DETECTORS, safetensors.numpy.save(arrays))
        write_atomically(directory / _VOCABULARY, json.dumps(stored))
        for name, wanted in self.features.texts_to_save(self.vocabulary).items():
            known = self.features.embeddings[name]
            kept = {text: known[text] for text in sorted(wanted) if text in known}
            Cache(directory).write(_embeddings_key(name, self.features), texts.to_arrays(kept))

    @functools.cached_property
    def model(self) -> Head | Ensemble:
        """The network, which takes the config's values as plain fields."""
        keys = self.config.photos.to_dict()
        fields = {x.name: keys[x.name] for x in dataclasses.fields(Head) if x.name in keys}
        make_head = functools.partial(self._classes.head, **fields, num_tuned=len(self.tuned))
        return Ensemble(make_head, size) if (size := keys.get("num_heads", 1)) > 1 else make_head()

    @functools.cached_property
    def features(self) -> Features:
        """The frozen encoders, with the text embeddings that the workdir holds for them."""
        features = self._classes.features(self.config.photos)
        for name in ENCODERS:
            if self._stored and (x := Cache(self._stored).get(_embeddings_key(name, features))):
                features.embeddings[name] |= texts.from_arrays(x)
        return features

    @functools.cached_property
    def featurizer(self) -> CachedFeaturizer:
        """The featurizer for the photos and queries that `prepare` has seen."""
        return self._classes.featurizer(
            photos=self.features.photos,
            max_words=self.config.data.max_words,
            flip=self.config.data.flip,
            num_detections=self.features.image_encoders.num_detections,
            tuned=self._offset_rows,
            owlvit=self.features.embeddings["owlvit"],
            siglip=self.features.embeddings["siglip"],
        )

    @property
    def gives_several(self) -> bool:
        """Whether the head can give several boxes, as all but that of version 0.1 can."""
        return self.config.photos.num_proposals > 0

    @property
    def training_featurizer(self) -> CachedFeaturizer:
        """A featurizer for shorter queries. With no position embeddings, the head reads any."""
        length = min(self.config.data.max_words, self.config.photos.training_words)
        return dataclasses.replace(self.featurizer, max_words=length)

    @functools.cached_property
    def inspector(self) -> Inspector:
        """The search for instances, the verifier and the reader. Each loads when it is needed."""
        photos = self.config.photos
        return Inspector(self.features, photos.verifier, photos.reader, self.detectors)

    def knows(self, word: str) -> bool:
        """Whether the model can check a word against a photo."""
        is_known = self.featurizer.is_known
        if word not in is_known:
            is_known[word] = word in self.vocabulary or self.features.text_encoders.can_read(word)
        return is_known[word]

    def noun_offsets(self, weights: Weights) -> dict[str, np.ndarray]:
        """Returns what fine-tuning has added to OWL-ViT's embedding of each of the user's nouns."""
        if not self.tuned:
            return {}
        offsets = np.asarray(weights["params/tuning/embedding"])
        return {noun: offsets[row] for noun, row in self._offset_rows.items()}

    def fit_detectors(self) -> None:
        """Fits a detector for each class in a new run's rows. Their photos must be prepared."""
        classes = class_names.labelled_classes(self._records) if self.gives_several else {}
        self.detectors |= fit_detectors(self.inspector.detections, classes)

    def unload(self) -> None:
        """Frees the memory of the pretrained models. Each loads again if it is needed."""
        self.features.unload()
        vars(self).pop("inspector", None)
        memory.release_memory()

    def prepare(
        self, photos: Sequence[Photo], queries: Sequence[Words], store: bool = True
    ) -> None:
        """Runs the encoders on the photos, words and chunks that they haven't seen.

        Args:
            photos: The photos that the featurizer will be asked for.
            queries: The queries that it will be asked for.
            store: Whether to keep the features on disk, and to cover training's shortened and
                mirrored queries too. If false, these photos replace the last ones in memory.

        Raises:
            InputError: A photo can't be read, or the cache can't be read or written.
        """
        needed = {query[: self.config.data.max_words] for query in queries}
        if store:
            needed |= {query[: self.training_featurizer.max_words] for query in needed}
            needed |= set(map(mirror_words, needed))
        words = {word for query in needed for word in query}
        chunks = self.featurizer.chunk_texts(needed)
        self.features.add(photos, {"owlvit": words | chunks, "siglip": words}, store)
        for word in words:
            self.knows(word)  # The featurizer reads what this remembers.

    def load_pretrained(self, variables: Variables) -> Variables:
        """Computes the frozen parameters from the training data.

        Args:
            variables: Freshly initialised variables, which are changed in place.

        Returns:
            The variables, with the mean embeddings, the chunk map and the distractor nouns.
        """
        photos = list(by_photo(self._records))[:_CENTRE_PHOTOS]
        queries = [row.query[: self.config.data.max_words] for row in self._records]
        self.prepare(photos, queries)
        params, words = variables["params"], sorted(set().union(*queries))
        for name, known in self.features.embeddings.items():
            params["centres"][name] = np.mean([known[word] for word in words], 0, np.float32)
        for name, mean in self._mean_image_embeddings(photos).items():
            centres = params["photo_centre"] if name == "whole" else params["scene"]["centres"]
            centres[name] = mean
        if self.gives_several:
            centre, siglip = params["centres"]["siglip"], self.features.embeddings["siglip"]
            params["chunk_map"] = self._fit_chunk_map(queries, centre)
            true = (query for query, row in zip(queries, self._records, strict=True) if row.box)
            params["rivals"] = distractors.collect(true, siglip, centre)
        return variables

    def localization_loss(
        self, outputs: Outputs, boxes: Float[Array, "P Q K 4"], has_box: Bool[Array, "P Q"]
    ) -> tuple[Float[Array, "P Q"], Float[Array, "P Q"]]:
        """Returns each query's loss and its weight in the mean, as `candidate_loss` describes."""
        return candidate_loss(outputs, boxes, has_box)

    def check_encoders(self, trained: ConfigDict) -> None:
        """Checks that the config names the encoders that the head was trained on.

        On the features of other encoders, the head's answers would mean nothing.

        Args:
            trained: The config that the head was trained with.

        Raises:
            InputError: An encoder is another model, and not a copy under another name.
        """
        for name in ENCODERS:
            given, trained_on = self.config.photos[name], trained.photos[name]
            if given != trained_on and not self._is_same_model(name, given, trained_on):
                raise InputError(
                    f"config.photos.{name} is {given}, but the head in {self._stored} reads "
                    f"another model. Give {trained_on}, or a copy of it."
                )

    @functools.cached_property
    def _offset_rows(self) -> dict[str, int]:
        """Each tuned noun's row of offsets. A plural's row also serves its singular if need be."""
        rows = {noun: row for row, noun in enumerate(self.tuned, 1)}
        return {singular(noun) or noun: row for noun, row in rows.items()} | rows

    @property
    def _classes(self) -> _Classes:
        if self.gives_several:
            return _Classes(Head, Features, CachedFeaturizer)
        return _Classes(version_0_1.Head, version_0_1.Features, version_0_1.CachedFeaturizer)

    def _is_same_model(self, encoder: str, given: str, trained_on: str) -> bool:
        """Embeds one of the workdir's stored words again, and compares the two embeddings."""
        stored = self._stored_embeddings(encoder)
        if not stored:
            return version_0_1.may_be_same_model(given, trained_on)
        word, expected = next(iter(stored.items()))
        actual = self.features.text_encoders.embed(encoder, [word])[word]
        return actual.shape == expected.shape and float(actual @ expected) >= _SAME_MODEL_COSINE

    def _stored_embeddings(self, encoder: str) -> texts.Embeddings:
        """Reads the workdir's embeddings from an encoder, whichever revision it had then."""
        assert self._stored
        workdir, embeddings = Cache(self._stored), {}
        for key in workdir.keys():  # noqa: SIM118
            if key.startswith(f"words-{encoder}"):
                embeddings.update(texts.from_arrays(workdir.read(key)))
        return embeddings

    def _mean_image_embeddings(self, photos: Sequence[Photo]) -> dict[str, np.ndarray]:
        """Averages the embeddings of the shared candidates, the patches and the whole photos."""
        count, means = self.config.photos.num_candidates, collections.defaultdict(list)
        for photo in photos:
            arrays = self.featurizer.view(photo, None).arrays
            for name in arrays.keys() & {*ENCODERS, "patches", "whole"}:
                rows = arrays[name][: count if name in ENCODERS else None]
                means[name].append(rows.mean(0, np.float32))
        return {name: np.mean(each, 0) for name, each in means.items()}

    def _fit_chunk_map(self, queries: Sequence[Words], centre: np.ndarray) -> Variables:
        chunks = {x.text: query[x.start : x.stop] for query in queries for x in chunks_of(query)}
        # Ordering by a hash gives a sample that doesn't depend on the seed, so all heads share it.
        sample = sorted(chunks, key=lambda text: content_key(text.encode()))[:_MAPPED_CHUNKS]
        self.features.add_texts("siglip", sample, True)
        owlvit, siglip = (self.features.embeddings[name] for name in ENCODERS)
        words = (np.array([siglip[word] for word in chunks[text]]) for text in sample)
        summed = [l2_normalize(each - centre).sum(0) for each in words]
        whole = (np.array([known[text] for text in sample], "f") for known in (owlvit, siglip))
        return chunk_map.fit(np.array(summed), *whole)


def _embeddings_key(encoder: str, features: Features) -> str:
    return f"words-{encoder}-{features.text_key}"
