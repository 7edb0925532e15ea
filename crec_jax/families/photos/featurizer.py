"""Photos and queries as frozen features. NumPy only, so that data workers can run it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from crec_jax.storage.cache import Cache
from input_pipeline.boxes import Frame
from input_pipeline.featurizer import Arrays, View
from input_pipeline.records import Photo
from input_pipeline.text import Words

# The photo is stretched over the canvas, as both encoders see it.
CANVAS = (0.0, 0.0, 1.0, 1.0)


# grain names each step by its repr, and printing every word's arrays would take half a minute.
@dataclasses.dataclass(repr=False)
class CachedFeaturizer:
    """Reads what `PhotosFamily.prepare` has computed."""

    cache: Cache
    max_words: int
    flip: bool
    vocabulary: frozenset[str]  # Words that are known although both tokenizers split them.
    photos: dict[Photo, str | Arrays] = dataclasses.field(default_factory=dict)  # Or a cache key.
    words: dict[str, Arrays] = dataclasses.field(default_factory=dict)

    def view(self, photo: Photo, rng: np.random.Generator | None) -> View:
        """Mirroring moves the boxes alone: what lies in them looks much the same either way."""
        stored = self.photos[photo]
        arrays = self.cache.read(stored) if isinstance(stored, str) else dict(stored)
        width, height = arrays.pop("size").tolist()
        mirrored = bool(self.flip and rng is not None and rng.random() < 0.5)
        if mirrored:
            arrays["boxes"] = Frame((1, 1), CANVAS, True).to_canvas(arrays["boxes"]).astype("f")
        return View(arrays, Frame((width, height), CANVAS, mirrored))

    def encode(self, queries: Sequence[Words]) -> Arrays:
        """Every word helps to find the box, but only a known one can be held against the query."""
        shape, example = (len(queries), self.max_words), next(iter(self.words.values()))
        arrays = {
            name: np.zeros((*shape, len(example[name])), np.float16)
            for name in ("owlvit", "siglip")
        }
        is_word, is_known = np.zeros(shape, bool), np.zeros(shape, bool)
        for row, query in enumerate(queries):
            for place, word in enumerate(query[: self.max_words]):
                entry = self.words[word]
                for name, array in arrays.items():
                    array[row, place] = entry[name]
                is_word[row, place] = True
                is_known[row, place] = entry["is_whole"] or word in self.vocabulary
        return arrays | {"is_word": is_word, "word_mask": is_known}
