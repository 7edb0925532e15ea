"""The paper's network on a frozen OWL-ViT, which runs once for each photo and is cached."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from PIL import Image

from crec_jax import devices
from crec_jax.models.backbones.owlvit import as_maps
from crec_jax.pretrained import owlvit
from crec_jax.pretrained.hub import HubModel
from crec_jax.storage.cache import Cache, content_key, user_cache
from input_pipeline.boxes import Frame
from input_pipeline.featurizer import Arrays, View
from input_pipeline.records import Photo
from input_pipeline.text import Words
from input_pipeline.vocabulary import Vocabulary

# Raise it whenever the same weights would give other features, so that caches are left behind.
_VERSION = 1


class DetectionStore:
    """Runs the tower on the photos that it hasn't seen, stretched over the canvas."""

    def __init__(self, source: str, side: int, dtype: str) -> None:
        """`dtype` is `config.dtype`. With "auto", even a CPU uses bfloat16 if it can."""
        if dtype == "auto":
            dtype = "bfloat16" if devices.has_bfloat16() else "float32"
        self._model, self._side, self._dtype = HubModel.named(source), side, dtype
        self.cache = user_cache(
            "detections", f"{_VERSION}-{self._model.revision[:16]}-{side}-{dtype}"
        )
        self.keys: dict[Photo, str] = {}
        self.held: dict[str, Arrays] = {}  # By key: those that weren't to be stored.
        self._passing: list[Photo] = []  # Known only from the last call without `store`.

    def prepare(self, photos: Sequence[Photo], store: bool) -> None:
        """See `Family.prepare`."""
        keys = {photo: content_key(photo.read()) for photo in photos}
        missing = {key: photo for photo, key in keys.items() if key not in self.cache}
        if store:
            for key in tqdm.tqdm(missing, "Encoding photos", unit="photo", disable=not missing):
                self.cache.write(key, self._encode(missing[key]))
            self._passing = [photo for photo in self._passing if photo not in keys]
        else:
            held = {key: self.held.get(key) or self._encode(missing[key]) for key in missing}
            self.held.clear()
            self.held.update(held)
            for photo in self._passing:
                self.keys.pop(photo, None)
            self._passing = [photo for photo in keys if photo not in self.keys]
        self.keys.update(keys)

    def _encode(self, photo: Photo) -> Arrays:
        image = photo.load()
        pixels = np.asarray(image.resize((self._side,) * 2, Image.Resampling.BICUBIC))
        found = {name: np.asarray(x)[0] for name, x in self._detect(pixels[None]).items()}
        return found | {
            "embeddings": found["embeddings"].astype(np.float16),
            "size": np.array(image.size),
        }

    @functools.cached_property
    def _detect(self) -> Callable[[np.ndarray], dict[str, jax.Array]]:
        tower, variables = owlvit.load_detector(self._model, jnp.dtype(self._dtype))
        apply: Callable[..., Any] = tower.apply
        return functools.partial(jax.jit(lambda *x: as_maps(apply(*x))), variables)


# grain names each step by its repr, which would list every photo.
@dataclasses.dataclass(frozen=True, repr=False)
class DetectionFeaturizer:
    """Reads what `DetectionStore.prepare` has computed."""

    vocabulary: Vocabulary
    image_size: int
    max_words: int
    flip: bool
    cache: Cache
    keys: dict[Photo, str]
    held: dict[str, Arrays]

    def view(self, photo: Photo, rng: np.random.Generator | None, may_mirror: bool = True) -> View:
        """Mirroring moves the patches and their boxes: what they show is much the same."""
        key = self.keys[photo]
        arrays = dict(self.held.get(key) or self.cache.read(key))
        width, height = arrays.pop("size").tolist()
        mirrored = bool(self.flip and may_mirror and rng is not None and rng.random() < 0.5)
        if mirrored:
            arrays = {name: x[:, ::-1] for name, x in arrays.items()}
            unit = Frame((1, 1), (0, 0, 1, 1), mirrored)
            arrays["boxes"] = unit.to_canvas(arrays["boxes"]).astype(np.float32)
        canvas = (0, 0, self.image_size, self.image_size)
        return View(arrays, Frame((width, height), canvas, mirrored))

    def encode(self, queries: Sequence[Words]) -> Arrays:
        """`tokens` and `word_mask`."""
        return self.vocabulary.encode(queries, self.max_words)
