"""The frozen text towers, and the embeddings that they have already given."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np
import spellchecker
import tokenizers
import tqdm
from jaxtyping import Array, DTypeLike

from crec_jax.pretrained import owlvit, siglip
from crec_jax.pretrained.hub import HubModel
from crec_jax.pretrained.transformer import in_batches
from crec_jax.storage.cache import Cache, content_key
from input_pipeline.featurizer import Arrays

Embeddings = dict[str, np.ndarray]  # By text.

_TEXTS_PER_FILE = 512
# Rows are padded to one of these shapes, each of which is a compile: a query's few, or training's.
_OWLVIT_LENGTHS = (6, 12)
_OWLVIT_BATCHES = (4, 64)
_SIGLIP_BATCHES = (1, 16)

# SigLIP's base text tower gathers its answer in a few padding places, the same for every word.
# Those, the word's own places, and one place for all the rest give nearly the full embedding at a
# third of the cost.
_BUSY_PLACES = (16, 18, 22, 27, 36, 39, 41, 43, 47, 48, 49, 50, 52, 56, 57, 58, 62, 63)
_IDLE_PLACE = 8
_SIGLIP_PIECES = (3, 7)

# Real words that no dictionary has yet ("smart|watch") split into longer pieces than noise does.
_LETTERS_PER_PIECE = 3.5


class TextEncoders:
    """Each tower is loaded when a text first needs it."""

    def __init__(
        self, detector: HubModel, embedder: HubModel, dtype: DTypeLike, is_open: bool
    ) -> None:
        """Unless `is_open`, a word is cut after a few pieces, and only a whole one is known."""
        self._detector, self._embedder, self._dtype = detector, embedder, dtype
        self._is_open = is_open

    def embed(self, encoder: str, texts: Sequence[str]) -> Embeddings:
        """Unit vectors from "owlvit" or "siglip"."""
        return (self._with_owlvit if encoder == "owlvit" else self._with_siglip)(texts)

    def can_read(self, word: str) -> bool:
        """Whether this is English to the encoders, rather than a typo, noise or another script."""
        first, second = self._tokenizers
        pieces = min(len(first.encode(word)), len(second.encode(word, add_special_tokens=False)))
        if not word.isascii() or pieces == 1 or not self._is_open:
            return word.isascii() and pieces == 1
        dictionary = _dictionary()
        if word in dictionary:
            return True
        is_long = len(word) >= _LETTERS_PER_PIECE * pieces
        return is_long and not dictionary.known(dictionary.edit_distance_1(word))

    def _with_owlvit(self, texts: Sequence[str]) -> Embeddings:
        tokenizer, (short, long) = self._tokenizers[0], _OWLVIT_LENGTHS

        def length(text: str) -> int:  # With a start and an end.
            return long if self._is_open and len(tokenizer.encode(text)) + 2 > short else short

        found: Embeddings = {}
        for size, group in _grouped(texts, length):
            ids = owlvit.tokenize(tokenizer, group, size)
            found.update(zip(group, in_batches(self._owlvit, ids, _OWLVIT_BATCHES), strict=True))
        return found

    def _with_siglip(self, texts: Sequence[str]) -> Embeddings:
        tokenizer, (few, many) = self._tokenizers[1], _SIGLIP_PIECES
        pieces = {text: tokenizer.encode(text, add_special_tokens=False).ids for text in texts}
        end = tokenizer.token_to_id(siglip.END)
        found: Embeddings = {}
        for size, group in _grouped(
            texts, lambda text: many if self._is_open and len(pieces[text]) > few else few
        ):
            length, apply = self._siglip
            ids = np.array([(pieces[text][:size] + [end] * length)[:length] for text in group])
            rows = in_batches(functools.partial(apply, size), ids, _SIGLIP_BATCHES)
            found |= dict(zip(group, rows, strict=True))
        return found

    @functools.cached_property
    def _owlvit(self) -> Callable[[np.ndarray], Array]:
        tower, variables = owlvit.load_text_tower(self._detector, self._dtype)
        return functools.partial(jax.jit(tower.apply), variables)

    @functools.cached_property
    def _siglip(self) -> tuple[int, Callable[[int, np.ndarray], Array]]:
        tower, variables = siglip.load_text_tower(self._embedder, self._dtype)
        is_base = (tower.max_tokens, tower.shape.width, tower.vocabulary_size) == (64, 768, 32000)

        def apply(variables: dict, pieces: int, ids: Array) -> Array:
            places = (*range(pieces + 1), _IDLE_PLACE, *_BUSY_PLACES)
            idle = tower.max_tokens + 1 - len(places)
            counts = tuple(idle if place == _IDLE_PLACE else 1 for place in places)
            return tower.apply(variables, ids, *((places, counts) if is_base else ()))  # type: ignore[return-value]

        return tower.max_tokens, functools.partial(jax.jit(apply, static_argnums=1), variables)

    @functools.cached_property
    def _tokenizers(self) -> tuple[tokenizers.Tokenizer, tokenizers.Tokenizer]:
        return owlvit.load_tokenizer(self._detector), siglip.load_tokenizer(self._embedder)


def fill(
    known: Embeddings,
    texts: Iterable[str],
    embed: Callable[[Sequence[str]], Embeddings],
    cache: Cache | None,
) -> None:
    """Adds the texts that `known` lacks, reading and extending the cache if there is one."""
    missing = set(texts) - known.keys()
    for key in cache.keys() if cache and missing else ():
        assert cache
        known.update(from_arrays(cache.read(key)))
    ordered = sorted(missing - known.keys())
    starts = range(0, len(ordered), _TEXTS_PER_FILE)
    for start in tqdm.tqdm(starts, "Encoding words", unit="batch", disable=len(starts) < 2):
        known.update(new := embed(ordered[start : start + _TEXTS_PER_FILE]))
        if cache:
            arrays = to_arrays(new)
            cache.write(content_key(arrays["texts"].tobytes()), arrays)


def to_arrays(embeddings: Embeddings) -> Arrays:
    """The form in which embeddings are stored."""
    texts = np.frombuffer("\n".join(embeddings).encode(), np.uint8)
    return {"texts": texts, "embeddings": np.array(list(embeddings.values()), np.float16)}


def from_arrays(arrays: Arrays) -> Embeddings:
    """The inverse of `to_arrays`."""
    texts = arrays["texts"].tobytes().decode().split("\n")
    return dict(zip(texts, arrays["embeddings"], strict=False))


@functools.cache
def _dictionary() -> spellchecker.SpellChecker:
    return spellchecker.SpellChecker()


def _grouped(texts: Sequence[str], key: Callable[[str], int]) -> list[tuple[int, list[str]]]:
    return [(size, list(group)) for size, group in itertools.groupby(sorted(texts, key=key), key)]
