"""The frozen encoders: everything that is computed once for a photo, or once for a word."""

import functools
import hashlib
import importlib.resources
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from jaxtyping import Array, Float
from PIL import Image

from crec_jax.families.photos import regions
from crec_jax.pretrained import owlvit, siglip
from crec_jax.pretrained.hub import Checkpoint
from input_pipeline.errors import InputError
from input_pipeline.featurizer import Arrays

# Raise it whenever the same weights would give other features, so that caches are left behind.
FEATURES_VERSION = 1

# It halves the memory, and nearly halves the time on a processor with bfloat16 instructions.
KERNEL_TYPE = jnp.bfloat16

WORD_BATCH = 8
OWLVIT_WORD_TOKENS = 6  # A start, up to four pieces, and an end.

# SigLIP's base text tower gathers its answer in a few padding places, the same for every word.
# Those, the word's own places, and one place for the other 42 give nearly the full embedding at a
# third of the cost.
_BUSY_PLACES = (16, 18, 22, 27, 36, 39, 41, 43, 47, 48, 49, 50, 52, 56, 57, 58, 62, 63)
SIGLIP_PLACES = (0, 1, 2, 3, 8, *_BUSY_PLACES)
SIGLIP_COUNTS = tuple(65 - len(SIGLIP_PLACES) if place == 8 else 1 for place in SIGLIP_PLACES)
SIGLIP_WORD_PIECES = 3

# SigLIP's own attention favours a few patches that sum up the whole photo.
REGION_FOCUS = 0.25
OTHER_NAME_PENALTY = 1.5


class Encoders:
    """OWL-ViT proposes boxes and embeds them; SigLIP gives a second opinion on each.

    Each tower is loaded, and compiled for one shape, when it is first needed.
    """

    def __init__(self, detector: Checkpoint, embedder: Checkpoint, side: int, count: int) -> None:
        """Photos are stretched to `side` pixels for the detector, which gives `count` boxes."""
        detector.expect("owlvit")
        embedder.expect("siglip")
        config = detector.config["vision_config"]
        patch, largest = config["patch_size"], config["image_size"]
        if side % patch or not 0 < side <= largest or not 1 < count <= (side // patch) ** 2:
            raise InputError(
                f"photos.image_side is {side} and photos.num_candidates is {count}; expected a "
                f"multiple of {patch} up to {largest}, and from 2 to one candidate per patch."
            )
        self._detector, self._embedder, self._side, self._count = detector, embedder, side, count

    @property
    def word_key(self) -> str:
        """Differs whenever `words` would."""
        return _digest(FEATURES_VERSION, self._detector.revision, self._embedder.revision)

    @property
    def photo_key(self) -> str:
        """Differs whenever `photo` would."""
        return _digest(self.word_key, self._side, self._count)

    def photo(self, image: Image.Image) -> Arrays:
        """The features of one upright RGB photo."""
        tower, _ = self._image_tower
        detections = self._detect(_stretch(image, self._side))
        tokens = self._tokens(_stretch(image, tower.grid * tower.patch))
        return self.describe(image, detections, tokens)

    def describe(
        self, image: Image.Image, detections: owlvit.Detections, tokens: Float[Array, "1 T C"]
    ) -> Arrays:
        """Every detection with the candidates first, and a closer description of those."""
        found = owlvit.Detections(*(np.asarray(field[0]) for field in detections))  # type: ignore[arg-type]
        names, penalties = self._names
        boxes = np.asarray(found.boxes).clip(0, 1)
        objectness = np.asarray(found.logits(names) - penalties).max(-1)  # type: ignore[arg-type]
        order = regions.rank(boxes, objectness)
        candidates = boxes[order[: self._count]]
        weights = regions.patch_weights(candidates, self._image_tower[0].grid)
        each_patch = np.eye(weights.shape[1], dtype=np.float32)
        pooled = self._pool(tokens, np.concatenate([weights, each_patch])[None])
        in_boxes, in_patches = np.split(np.asarray(pooled, np.float16)[0], [self._count])
        return {
            "boxes": boxes[order],
            "objectness": objectness[order],
            "shift": np.asarray(found.shift[order]),
            "scale": np.asarray(found.scale[order]),
            "owlvit": np.asarray(found.embeddings[order], np.float16),
            "siglip": in_boxes,
            "patches": in_patches,
            "patch_weights": weights.astype(np.float16),
            "colors": regions.color_histograms(image, candidates).astype(np.float16),
        }

    def words(self, words: Sequence[str]) -> Arrays:
        """Both embeddings of each word on its own, and whether either tokenizer has it whole."""
        first, second = self._tokenizers
        pieces = [second.encode(word, add_special_tokens=False).ids for word in words]
        length, embed = self._siglip_text
        end = second.token_to_id(siglip.END)
        ids = np.array([(row[:SIGLIP_WORD_PIECES] + [end] * length)[:length] for row in pieces])
        is_whole = [
            len(row) == 1 or len(first.encode(word)) == 1
            for word, row in zip(words, pieces, strict=True)
        ]
        return {
            "owlvit": self._embed_with_owlvit(words).astype(np.float16),
            "siglip": _in_batches(embed, ids).astype(np.float16),
            "is_whole": np.array(is_whole),
        }

    def _embed_with_owlvit(self, texts: Sequence[str]) -> Float[np.ndarray, "B C"]:
        ids = owlvit.tokenize(self._tokenizers[0], texts, OWLVIT_WORD_TOKENS)
        return _in_batches(self._owlvit_text, ids)

    @functools.cached_property
    def _names(self) -> tuple[Float[np.ndarray, "B C"], Float[np.ndarray, " B"]]:
        """What counts as an object: COCO's categories and, less readily, other common things."""
        text = (importlib.resources.files(__package__) / "names.txt").read_text()
        coco, others = ([name.strip() for name in part.split(",")] for part in text.split("\n\n"))
        penalties = np.repeat(np.float32([0, OTHER_NAME_PENALTY]), [len(coco), len(others)])  # type: ignore[arg-type]
        return self._embed_with_owlvit(coco + others), penalties

    @functools.cached_property
    def _detect(self) -> Callable[[np.ndarray], owlvit.Detections]:
        model, variables = owlvit.load_detector(self._detector, KERNEL_TYPE)
        return functools.partial(jax.jit(model.apply), variables)

    @functools.cached_property
    def _image_tower(self) -> tuple[siglip.ImageTower, dict]:
        return siglip.load_image_tower(self._embedder, KERNEL_TYPE)

    @functools.cached_property
    def _tokens(self) -> Callable[[np.ndarray], Array]:
        tower, variables = self._image_tower
        return functools.partial(
            jax.jit(functools.partial(tower.apply, method="tokens")), variables
        )

    @functools.cached_property
    def _pool(self) -> Callable[[Array, np.ndarray], Array]:
        tower, variables = self._image_tower
        pool = functools.partial(tower.apply, method="pool", focus=REGION_FOCUS)
        return functools.partial(jax.jit(pool), variables)

    @functools.cached_property
    def _owlvit_text(self) -> Callable[[np.ndarray], Array]:
        tower, variables = owlvit.load_text_tower(self._detector, KERNEL_TYPE)
        return functools.partial(jax.jit(tower.apply), variables)

    @functools.cached_property
    def _siglip_text(self) -> tuple[int, Callable[[np.ndarray], Array]]:
        tower, variables = siglip.load_text_tower(self._embedder, KERNEL_TYPE)
        apply = tower.apply
        if (tower.max_tokens, tower.shape.width, tower.vocabulary_size) == (64, 768, 32000):
            apply = functools.partial(apply, places=SIGLIP_PLACES, counts=SIGLIP_COUNTS)
        return tower.max_tokens, functools.partial(jax.jit(apply), variables)

    @functools.cached_property
    def _tokenizers(self) -> tuple[tokenizers.Tokenizer, tokenizers.Tokenizer]:
        return owlvit.load_tokenizer(self._detector), siglip.load_tokenizer(self._embedder)


def _stretch(image: Image.Image, side: int) -> np.ndarray:
    return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC))[None]


def _in_batches(function: Callable[[np.ndarray], Array], rows: np.ndarray) -> np.ndarray:
    """Applies a compiled function to any number of rows, always with the same shape."""
    padded = np.pad(rows, ((0, -len(rows) % WORD_BATCH), (0, 0)), mode="edge")
    results = [function(batch) for batch in np.split(padded, len(padded) // WORD_BATCH)]
    return np.concatenate(results)[: len(rows)]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
