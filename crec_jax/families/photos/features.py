"""Running the frozen encoders on whatever they haven't seen, and keeping what they give."""

import functools
import hashlib
from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np
import tqdm
from ml_collections import ConfigDict

from crec_jax import devices
from crec_jax.families.photos import texts
from crec_jax.families.photos.encoders import ImageEncoders, object_names
from crec_jax.families.photos.scene import ENCODERS
from crec_jax.pretrained.hub import HubModel
from crec_jax.storage.cache import content_key, user_cache
from input_pipeline.featurizer import Arrays
from input_pipeline.records import Photo

# Raise it whenever the same weights would give other features, so that caches are left behind.
FEATURES_VERSION = 1

_PHOTOS_AT_ONCE = 8
_RECENT_PHOTOS = 8  # Kept in memory, at 2 MB each, for further queries.


class Features:
    """The encoders, with their cache on disk and in memory."""

    def __init__(self, config: ConfigDict) -> None:
        """`config` is `config.photos`. The encoders are downloaded if need be."""
        detector, embedder = (HubModel.named(config[name]) for name in ENCODERS)
        is_open = config.num_proposals > 0
        # Converting to bfloat16 and back is slower than float32 on a processor without it. A head
        # without proposals has always had that rounding, and keeps it to give the same boxes.
        dtype = jnp.bfloat16 if devices.has_bfloat16() or not is_open else jnp.float32
        self.image_encoders = ImageEncoders(detector, embedder, dtype, config)
        self.text_encoders = texts.TextEncoders(detector, embedder, dtype, is_open)
        models = _digest(FEATURES_VERSION, detector.revision, embedder.revision)
        self.text_key = _digest(models, is_open)
        described = "all" if is_open else config.num_candidates
        self.cache = user_cache("photos", _digest(models, config.image_side, described))
        self.photos: dict[Photo, str | Arrays] = {}  # A cache key, or the features themselves.
        self.embeddings: dict[str, texts.Embeddings] = {name: {} for name in ENCODERS}
        self._held: list[Photo] = []
        self._recent: dict[str, Arrays] = {}

    def add_texts(self, encoder: str, wanted: Collection[str], store: bool) -> None:
        """Makes sure that `embeddings[encoder]` has these."""
        cache = user_cache(f"words-{encoder}", self.text_key) if store else None
        embed = functools.partial(self.text_encoders.embed, encoder)
        texts.fill(self.embeddings[encoder], wanted, embed, cache)

    def store_photos(self, photos: Sequence[Photo]) -> None:
        """Encodes those that the cache lacks, into it."""
        keys = {photo: content_key(photo.read()) for photo in photos}
        missing = list({key: x for x, key in keys.items() if key not in self.cache}.values())
        with tqdm.tqdm(
            desc="Encoding photos", total=len(missing), unit="photo", disable=not missing
        ) as bar:
            for start in range(0, len(missing), _PHOTOS_AT_ONCE):
                batch = missing[start : start + _PHOTOS_AT_ONCE]
                for photo, arrays in zip(batch, self._encode(batch, True), strict=True):
                    self.cache.write(keys[photo], arrays)
                bar.update(len(batch))
        self.photos.update(keys)

    def hold_photos(self, photos: Sequence[Photo]) -> None:
        """Encodes photos into memory, in place of those of the last call."""
        for photo in self._held:
            self.photos.pop(photo, None)
        keys = {photo: content_key(photo.read()) for photo in photos}
        recent = self._recent
        missing = {k: x for x, k in keys.items() if k not in recent and k not in self.cache}
        recent.update(zip(missing, self._encode(list(missing.values()), False), strict=True))
        for photo, key in keys.items():
            self.photos[photo] = recent.get(key, key)
            if key in recent:
                recent[key] = recent.pop(key)
        self._held, self._recent = list(keys), dict(list(recent.items())[-_RECENT_PHOTOS:])

    def names(self, store: bool) -> np.ndarray:
        """OWL-ViT's embeddings of `object_names`."""
        self.add_texts("owlvit", object_names(), store)
        return np.array([self.embeddings["owlvit"][name] for name in object_names()], np.float32)

    def _encode(self, photos: Sequence[Photo], store: bool) -> list[Arrays]:
        if not photos:
            return []
        return self.image_encoders.encode([photo.load() for photo in photos], self.names(store))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
