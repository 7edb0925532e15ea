import pytest

from crec_jax.parsing.spelling import corrected, english_dictionary, singular

# Each plural is followed by its singular.
PAIRS = """wolves wolf, movies movie, puppies puppy, cookies cookie, knives knife, leaves leaf,
    gloves glove, loaves loaf, boxes box, buses bus, horses horse, benches bench, shoes shoe,
    potatoes potato, people person, women woman, firemen fireman, children child, geese goose,
    taxis taxi, platelets platelet, hoverboards hoverboard"""


def is_english(word):
    return word in english_dictionary()


@pytest.mark.parametrize(("plural", "one"), [pair.split() for pair in PAIRS.split(",")])
def test_a_plural_has_its_singular(plural, one):
    assert singular(plural) == one


@pytest.mark.parametrize(
    "word",
    ["dog", "bus", "grass", "cactus", "tennis", "lens", "glasses", "sheep", "specimen", "mans"],
)
def test_other_words_have_no_singular(word):
    assert singular(word) is None


def test_a_misspelt_plural_is_corrected_as_typed():
    assert singular("umbrelas") is None
    assert corrected("umbrelas", is_english) == "umbrellas"


@pytest.mark.parametrize(
    ("typo", "word"),
    [("umbrela", "umbrella"), ("bicylce", "bicycle"), ("helmett", "helmet"), ("withot", "without")],
)
def test_a_clear_typo_is_corrected(typo, word):
    assert corrected(typo, is_english) == word


@pytest.mark.parametrize("word", ["tumor", "dgo", "xqzzy", "b747", "猫猫猫猫", "x" * 2000])
def test_english_short_and_unrecognisable_words_are_left_alone(word):
    assert corrected(word, is_english) is None


@pytest.mark.parametrize("word", ["rightside", "redshirt", "theman", "greenblack", "carhead"])
def test_a_missing_space_is_not_mended_into_another_word(word):
    assert corrected(word, is_english) is None


def test_a_typo_becomes_only_a_word_that_the_model_knows():
    assert corrected("umbrela", {"dog"}.__contains__) is None


def test_a_typo_between_two_likely_words_is_left_alone():
    assert corrected("boak", {"boat"}.__contains__) == "boat"
    assert corrected("boak", {"boat", "book"}.__contains__) is None
