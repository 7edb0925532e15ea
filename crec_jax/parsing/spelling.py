"""Singulars and corrections of typos, both decided with an English dictionary."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from crec_jax.parsing.word_classes import PLURAL_ONLY, SAME_IN_PLURAL, is_person
from input_pipeline import lexicon

# The plurals of the lexicon's nouns, and others that `_ENDINGS` would get wrong.
_IRREGULAR = {
    lexicon.plural(entry.word): entry.word
    for entry in lexicon.entries()
    if entry.is_noun and entry.form == "plain" and entry.word not in SAME_IN_PLURAL
} | {
    "leaves": "leaf",
    "halves": "half",
    "calves": "calf",
    "teeth": "tooth",
    "mice": "mouse",
    "oxen": "ox",
    "cacti": "cactus",
    "persons": "person",
    "menus": "menu",
    "kiwis": "kiwi",
    "ones": "one",
}
# The endings of plurals, and what each may stand for. The commonest word among them is taken.
_ENDINGS = (
    (r"(?<=[a-z]{2}[^isu\d])s$", ""),
    (r"((?<=[sxzo])|(?<=[cs]h))es$", ""),
    (r"(?<=[a-z]{2})ies$", "y"),
    (r"(?<=[a-z]{2})ves$", "f"),
    (r"(?<=[a-z]{2})ves$", "fe"),
    (r"(?<=[a-z]{3})men$", "man"),
)

# A shorter word is one edit away from too many others.
_SHORTEST_TYPO = 4
# A missing space is looked for only between words of this length. Too many typos begin with "a".
_SHORTEST_HALF = 3
# A correction is clear if it is this many times as common as every other.
_CLEAR_LEAD = 10


@functools.cache
def english_dictionary() -> Any:
    """Returns a `SpellChecker`, which holds English words and how common each is."""
    import spellchecker  # Most queries never need it.

    return spellchecker.SpellChecker()


def singular(word: str) -> str | None:
    """Returns the singular of a plural noun, or None if the word is not a plural.

    A misspelt plural has no singular, so that it is corrected as it was typed.
    """
    if word in PLURAL_ONLY:
        return None
    if word in _IRREGULAR:
        return _IRREGULAR[word]
    forms = [
        re.sub(ending, replacement, word)
        for ending, replacement in _ENDINGS
        if re.search(ending, word)
    ]
    if not forms:
        return None
    dictionary = english_dictionary()
    if (best := max(forms, key=dictionary.__getitem__)) in dictionary:
        is_possessive = is_person(best) and lexicon.plural(best) != word  # As "mans" is.
        return None if is_possessive else best
    # "Mercedes" is a word of its own. "Hoverboards" is in no dictionary, and is a plural.
    is_new = word not in dictionary and not corrected(word, lambda other: other.endswith("s"))
    return best if is_new and word.endswith("s") else None


def corrected(word: str, is_known: Callable[[str], bool]) -> str | None:
    """Corrects a clear typo.

    Args:
        word: A word that the model doesn't know.
        is_known: Tells whether the model knows a word.

    Returns:
        The known word that is one edit away, or None if the word is correct English, or if no
        such word is clearly the one that was meant.
    """
    if len(word) < _SHORTEST_TYPO or not (word.isascii() and word.isalpha()):
        return None
    dictionary = english_dictionary()
    if word in dictionary:
        return None
    near = sorted(filter(is_known, dictionary.known(dictionary.edit_distance_1(word))))
    if not word.endswith("s"):  # "Helmett" is one edit from "helmets" too.
        near = [other for other in near if not (other.endswith("s") and other[:-1] in near)]
    # A word that people use for objects in photos is likelier than a commoner word that they don't.
    near = [other for other in near if lexicon.lookup(other)] or near
    if not near:
        return None
    best, *others = sorted(near, key=dictionary.__getitem__, reverse=True)
    rivals = [dictionary[other] for other in others]
    if not lexicon.lookup(best):
        rivals += _counts_as_two_words(word)
    return best if dictionary[best] >= _CLEAR_LEAD * max(rivals, default=0) else None


def _counts_as_two_words(word: str) -> Iterator[float]:
    """Estimates how common each reading with a space is, such as "right side" for "rightside"."""
    dictionary = english_dictionary()
    for cut in range(_SHORTEST_HALF, len(word) - _SHORTEST_HALF + 1):
        first, second = word[:cut], word[cut:]
        by_chance = dictionary[first] * dictionary[second] / dictionary.word_frequency.total_words
        yield math.inf if lexicon.lookup(first) and lexicon.lookup(second) else by_chance
