"""The `photos` head as a model family: it reads frozen features, and picks among their boxes."""

import collections
import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from etils import epath
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from crec_jax.families.photos.encoders import Encoders
from crec_jax.families.photos.featurizer import CachedFeaturizer
from crec_jax.families.photos.head import ENCODERS, Head
from crec_jax.models.localization import overlaps
from crec_jax.models.outputs import Outputs
from crec_jax.pretrained.hub import Checkpoint
from crec_jax.storage.cache import content_key, user_cache
from crec_jax.weights import Variables
from input_pipeline import images
from input_pipeline.featurizer import Arrays
from input_pipeline.files import write_atomically
from input_pipeline.records import Photo, Record, by_photo
from input_pipeline.text import Words, mirror_words

_VOCABULARY = "vocabulary.json"
_MIN_WORD_COUNT = 3  # Rarer words may well be typos.
_WORDS_PER_FILE = 256
_CENTRE_PHOTOS = 300
_OVERLAP_WEIGHT = 2.0


@dataclasses.dataclass
class PhotosFamily:
    """See `crec_jax.families.protocol.Family`."""

    config: ConfigDict
    vocabulary: frozenset[str]
    _records: Sequence[Record] = ()

    frozen = ("centres", "scene/centres")

    @classmethod
    def create(cls, config: ConfigDict, records: Sequence[Record], parent: Self | None) -> Self:
        """Notes which words the true queries use, adding to a parent's."""
        queries = {(row.photo, row.query) for row in records if row.box}
        counts = collections.Counter(word for _, query in queries for word in query)
        words = tuple(word for word, count in counts.items() if count >= _MIN_WORD_COUNT)
        inherited = parent.vocabulary if parent else frozenset()
        return cls(config, inherited.union(words, mirror_words(words)), records)

    @classmethod
    def load(cls, config: ConfigDict, directory: epath.Path) -> Self:
        """Reads the vocabulary."""
        return cls(config, frozenset(json.loads((directory / _VOCABULARY).read_bytes())["words"]))

    def save(self, directory: epath.Path) -> None:
        """Writes the vocabulary."""
        write_atomically(directory / _VOCABULARY, json.dumps({"words": sorted(self.vocabulary)}))

    @functools.cached_property
    def model(self) -> Head:
        """The head, with the config's values as plain fields."""
        fields = self.config.photos.to_dict()
        names = {field.name for field in dataclasses.fields(Head)} & set(fields)
        return Head(**{name: fields[name] for name in names})

    @functools.cached_property
    def encoders(self) -> Encoders:
        """The frozen encoders, downloaded if need be."""
        photos = self.config.photos
        detector, embedder = (Checkpoint.named(photos[name]) for name in ENCODERS)
        return Encoders(detector, embedder, photos.image_side, photos.num_candidates)

    @functools.cached_property
    def featurizer(self) -> CachedFeaturizer:
        """Reads the features of whatever `prepare` has seen."""
        cache, data = user_cache("photos", self.encoders.photo_key), self.config.data
        return CachedFeaturizer(cache, data.max_words, data.flip, self.vocabulary)

    def prepare(
        self, photos: Sequence[Photo], queries: Sequence[Words], store: bool = True
    ) -> None:
        """Runs the encoders on the photos and words that they haven't seen.

        Without `store`, the photos stay in memory until the next call, and nothing is written.
        """
        distinct = list(dict.fromkeys(photos))
        words = {word for query in queries for word in query[: self.config.data.max_words]}
        words.update(mirror_words(tuple(words)))
        if not store or len(distinct) == 1:
            self._hold_photos(distinct)
            self._add_words(sorted(words - self.featurizer.words.keys()))
        else:
            self._prepare_photos(distinct)
            self._prepare_words(words)

    def load_pretrained(self, variables: Variables) -> Variables:
        """Sets the centres to the mean embeddings of the training words and candidates."""
        photos = list(by_photo(self._records))[:_CENTRE_PHOTOS]
        queries = [row.query[: self.config.data.max_words] for row in self._records]
        self.prepare(photos, queries)
        count, featurizer = self.config.photos.num_candidates, self.featurizer
        words = [featurizer.words[word] for word in sorted(set().union(*queries))]
        params = variables["params"]
        for name in ENCODERS:
            params["centres"][name] = np.mean([word[name] for word in words], 0, np.float32)
        kept = {"owlvit": slice(count), "siglip": slice(None), "patches": slice(None)}
        views = (featurizer.view(photo, None).arrays for photo in photos)
        means = [
            {k: view[k][rows].mean(0, np.float32) for k, rows in kept.items()} for view in views
        ]
        for name in kept:
            params["scene"]["centres"][name] = np.mean([mean[name] for mean in means], 0)
        return variables

    def localization_loss(
        self, outputs: Outputs, box: Float[Array, "P Q 4"], has_box: Bool[Array, "P Q"]
    ) -> tuple[Float[Array, "P Q"], Float[Array, "P Q"]]:
        """Eq. 6 over candidates: cross-entropy towards those on the target, and their GIoU."""
        iou, generalized = overlaps(outputs.boxes, box)
        iou = jax.lax.stop_gradient(iou)
        targets = jax.nn.softmax(10 * iou, where=iou > 0.4)
        losses = _OVERLAP_WEIGHT * (1 - generalized) - jnp.log(outputs.attention + 1e-9)
        # A query whose target no candidate covers has nothing to teach.
        counts = (has_box & (iou.max(-1) > 0.4)).astype(jnp.float32)
        return counts * (targets * losses).sum(-1), counts

    def _encode(self, data: bytes, photo: Photo) -> Arrays:
        image = images.decode(data, photo.name)
        return self.encoders.photo(image) | {"size": np.array(image.size)}

    def _hold_photos(self, photos: Sequence[Photo]) -> None:
        known = self.featurizer.photos
        for earlier in [other for other, kept in known.items() if not isinstance(kept, str)]:
            del known[earlier]
        for photo in photos:
            key = content_key(data := photo.read())
            known[photo] = key if key in self.featurizer.cache else self._encode(data, photo)

    def _prepare_photos(self, photos: Sequence[Photo]) -> None:
        cache = self.featurizer.cache
        keys = {photo: content_key(photo.read()) for photo in photos}
        missing = {key: photo for photo, key in keys.items() if key not in cache}
        for key, photo in _progress(list(missing.items()), "Encoding photos", "photo"):
            cache.write(key, self._encode(photo.read(), photo))
        self.featurizer.photos.update(keys)

    def _prepare_words(self, words: set[str]) -> None:
        cache, known = user_cache("words", self.encoders.word_key), self.featurizer.words
        if not words <= known.keys():
            for key in cache.keys():  # noqa: SIM118
                stored = cache.read(key)
                self._keep(stored.pop("words").tobytes().decode().split(), stored)
        missing = sorted(words - known.keys())
        for start in _progress(range(0, len(missing), _WORDS_PER_FILE), "Encoding words", "batch"):
            batch = missing[start : start + _WORDS_PER_FILE]
            text = " ".join(batch).encode()
            arrays = self._add_words(batch) | {"words": np.frombuffer(text, np.uint8)}
            cache.write(content_key(text), arrays)

    def _add_words(self, words: Sequence[str]) -> Arrays:
        arrays = self.encoders.words(words) if words else {}
        self._keep(words, arrays)
        return arrays

    def _keep(self, words: Sequence[str], arrays: Arrays) -> None:
        for row, word in enumerate(words):
            self.featurizer.words[word] = {name: x[row] for name, x in arrays.items()}


def _progress(items: Sequence, title: str, unit: str) -> Iterable:
    return tqdm.tqdm(items, title, unit=unit, mininterval=1, disable=not items)
