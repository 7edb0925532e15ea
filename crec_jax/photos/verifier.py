"""Checks a description against a crop of the photo, with a visual question answering model."""

import collections
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from crec_jax import devices
from crec_jax.parsing import word_classes
from crec_jax.parsing.tree import Condition, Description, text_of, words_of
from crec_jax.pretrained.blip import Blip
from crec_jax.pretrained.hub import HubModel
from crec_jax.pretrained.transformer import Memory
from input_pipeline import lexicon
from input_pipeline.cache import content_key

# BLIP was tuned at 384 px. At 224 px it takes half the time of this side, and errs more often.
CROP_SIDE = 320
# A crop extends past its box by this share of the box's sides, to show what the object holds or
# stands on. Its sides are also at least this share of the photo's shorter side, since a small
# object is hard to recognise alone.
_MARGIN = 0.2
_TIGHT_MARGIN = 0.06
# A crop's edges lie on a grid of about this many steps across, so that queries whose boxes differ
# slightly share one crop.
_GRID_STEPS = 12
# The keys and values of a crop take 30 MB.
_CROPS_KEPT = 6
MAX_COUNT = 12  # BLIP seldom saw a higher count in training.


class Verifier:
    """Answers questions of yes or no about crops. The model is loaded at the first question."""

    def __init__(self, source: str) -> None:
        """`source` is the hub name or the folder of a BLIP-VQA model."""
        self._source = source
        self._encoded: collections.OrderedDict[str, list[Memory]] = collections.OrderedDict()

    def yes_logits(self, crop: Image.Image, questions: Sequence[str]) -> list[float]:
        """Returns the log-odds of "yes" against "no" for each question about a crop."""
        yes, no = self._model.answer_logits(self._encode(crop), questions, ("yes", "no")).T
        return (yes - no).tolist()

    def count_logits(self, image: Image.Image, plural: str) -> list[float]:
        """Returns the logits of there being 0, 1, ... `MAX_COUNT` of something in an image."""
        question, counts = f"how many {plural} are there?", list(map(str, range(MAX_COUNT + 1)))
        return self._model.answer_logits(self._encode(image), [question], counts)[0].tolist()

    def answer(self, image: Image.Image, question: str) -> str:
        """Returns the answer to an open question about an image, in a few words."""
        return self._model.answer(self._encode(image), question)

    def _encode(self, crop: Image.Image) -> list[Memory]:
        """Encodes a crop, unless it is one of the last few."""
        key = content_key(repr(crop.size).encode() + crop.tobytes())
        if key not in self._encoded:
            self._encoded[key] = self._model.encode(crop)
        self._encoded.move_to_end(key)
        if len(self._encoded) > _CROPS_KEPT:
            self._encoded.popitem(last=False)
        return self._encoded[key]

    @functools.cached_property
    def _model(self) -> Blip:
        dtype = jnp.bfloat16 if devices.has_bfloat16() else jnp.float32
        return Blip(HubModel.named(self._source), CROP_SIDE, dtype)


def crop_around(image: Image.Image, box: ArrayLike, is_tight: bool = False) -> Image.Image:
    """Cuts out a box with a margin around it.

    Args:
        image: The photo.
        box: The box, in the photo's pixels.
        is_tight: Whether the margin is narrow, to leave out neighbouring objects.

    Returns:
        The crop, which has at least one pixel.
    """
    low, high = np.reshape(box, (2, 2))
    margin = _TIGHT_MARGIN if is_tight else _MARGIN
    sides = np.maximum((high - low) * (1 + 2 * margin), max(margin * min(image.size), 2))
    step = 2 ** np.floor(np.log2(np.maximum(sides / _GRID_STEPS, 1)))
    low, high = (np.round((low + high + sign * sides) / 2 / step) * step for sign in (-1, 1))
    low = low.clip(0, np.subtract(image.size, 1))
    return image.crop((*low.tolist(), *high.clip(low + 1, image.size).tolist()))


def question_about(description: Description) -> str | None:
    """Asks whether a crop shows the described object.

    Positions are left out, since a crop doesn't show where it was cut from.

    Args:
        description: Its `phrase` is asked, which is positive and singular.

    Returns:
        The question, or None if the description gives only a position.
    """
    placing = {x for each in description.conditions if each.kind == "position" for x in each.tokens}
    words = [token.word for token in description.phrase if token not in placing]
    if word_classes.PRONOUNS.union(word_classes.FUNCTION_WORDS).issuperset(words):
        return None
    return f"is this {_indefinite(words)}?"


def question_for_name(purpose: Condition) -> str:
    """Asks what object in the photo serves a purpose."""
    return f"what is {_indefinite(list(words_of(purpose.tokens)))}?"


def question_about_noun(description: Description) -> str:
    """Asks whether a crop shows the kind of object that the description names."""
    return f"is this {_indefinite(_noun(description).split())}?"


def question_about_condition(description: Description, condition: Condition) -> str:
    """Asks whether the object in a crop meets the positive form of a condition."""
    noun, (first, *rest) = _noun(description), text_of(condition.tokens).split()
    if first in ("with", "has", "have", "having") and rest:
        return f"does the {noun} have {' '.join(rest)}?"
    if first in ("wear", "wears") and rest:
        return f"is the {noun} wearing {' '.join(rest)}?"
    if condition.kind == "purpose":
        return f"is this {_indefinite(list(words_of(condition.tokens)))}?"
    if first == "whose":
        return f"is this {_indefinite(noun.split())} {text_of(condition.tokens)}?"
    return f"is the {noun} {text_of(condition.tokens)}?"


def _noun(description: Description) -> str:
    return text_of(description.noun) or "object"


def _indefinite(words: list[str]) -> str:
    """Joins a phrase's words, with "a" or "an" in place of its determiner."""
    if len(words) > 1 and words[0] in word_classes.DETERMINERS:
        words = words[1:]
    needs_article = words[0] not in word_classes.FUNCTION_WORDS and not words[0].startswith("some")
    return " ".join([lexicon.indefinite_article(words[0]), *words] if needs_article else words)
