import random

import pytest

from crec_jax.generation import candidates


def replacements(expression, word):
    """All that many draws offer."""
    attribute = next(a for a in expression.attributes if expression.record.query[a.index] == word)
    proposer, rng = candidates.Proposer([expression]), random.Random(0)
    draws = (proposer.replacements(expression, attribute, rng) for _ in range(200))
    return {entry.word for draw in draws for entry in draw}


@pytest.mark.parametrize(
    ("text", "word", "offered", "refused"),
    [
        ("man in blue", "man", "woman lady child", "guy person boy women zebra"),
        ("left man", "man", "woman skier", "guy person zebra pizza"),
        ("brown animal", "animal", "cow dog", "creature bus"),
        ("two zebras", "zebras", "giraffes cows", "giraffe animals"),
        ("a zebra grazing", "zebra", "giraffe", "elephant"),
        ("navy shirt", "navy", "red green", "blue dark purple left"),
        ("teal shirt", "teal", "red", "blue green turquoise"),
        ("white cow", "white", "black", "dark light"),
        ("light blue shirt", "light", "dark", "black red"),
        ("blond haired lady", "blond", "brunette", "bald"),
        ("left guy", "left", "right middle", "leftmost red"),
        ("guy on left", "left", "right", "middle center"),
        ("leftmost guy", "leftmost", "rightmost", "right"),
        ("big dog", "big", "small little", "large"),
        ("cat under table", "under", "above", "below beneath"),
        ("man with his dog", "man", "skier", "woman child"),
        ("girl on horse", "on", "under behind", "above beside"),
        ("left fork", "fork", "knife", "bowl"),
        ("man sitting", "sitting", "standing", "seated crouching"),
        ("striped tie", "striped", "plaid", "wooden"),
    ],
)
def test_replacements_keep_type_and_grammar_and_differ_in_meaning(
    expression, text, word, offered, refused
):
    words = replacements(expression(text), word)
    assert set(offered.split()) <= words
    assert words.isdisjoint(refused.split())


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("hot dog", "dog"),
        ("tennis player", "player"),
        ("man on phone", "on"),
        ("man not in red", "red"),
        ("second man from left", "left"),
        ("man walking a dog", "walking"),
        ("train sitting on track", "sitting"),
        ("glass of wine", "wine"),
        ("zebra above the baby one", "baby"),
        ("man with ski poles", "poles"),
        ("plate with less green", "green"),
        ("dark brown vase", "brown"),
    ],
)
def test_words_that_are_left_alone(expression, text, word):
    assert replacements(expression(text), word) == set()


def test_paraphrases_never_narrow_the_meaning(expression):
    original = expression("big man on navy couch")
    texts = {" ".join(e.apply(original.record.query)) for e in candidates.paraphrases(original)}
    assert texts == {
        "large man on navy couch",
        "big guy on navy couch",
        "big man on blue couch",
        "big man on navy sofa",
    }
