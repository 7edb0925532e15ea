import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from input_pipeline import text
from input_pipeline.errors import InputError
from input_pipeline.mirroring import can_mirror


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("  Man in  RED\tshirt!\n", "man in red shirt"),
        ("Café, naïve piñata", "cafe naive pinata"),
        (unicodedata.normalize("NFD", "café"), "cafe"),
        ("ｒｅｄ\u00a0ﬂag", "red flag"),
        ("\ufeffum\u00adbrella", "umbrella"),
        ("white/off-white t_shirt #2", "white off white t shirt 2"),
        ("<script>alert(1)</script> =SUM(A1)", "script alert 1 script sum a1"),
        ("the letter 's' on a 'small' sign", "the letter s on a small sign"),
        ("the boys' s car", "the boys s car"),
        *[(f"dog{mark}s paw", "dogs paw") for mark in ("'", "’", "´", "`", "＇", " '", " ' ")],
    ],
)
def test_a_query_as_typed_gives_the_clean_words(typed, clean):
    assert text.split_words(typed) == tuple(clean.split())


@given(st.text())
def test_splitting_clean_words_changes_nothing(query):
    words = text.split_words(query)
    assert text.split_words(" ".join(words)) == words
    assert all(word.isalnum() for word in words)


@given(st.lists(st.text("abcz19", min_size=1)), st.sampled_from([" ", "  ", ", ", "\t", "-", "…"]))
def test_case_and_separators_do_not_matter(words, separator):
    assert text.split_words(separator.join(words).upper()) == tuple(words)


@pytest.mark.parametrize("query", ["", "   ", "?!", "\u200b"])
def test_an_empty_query_is_refused(query):
    with pytest.raises(InputError, match=r"row 3: .* is empty"):
        text.parse_query(query, "row 3")


def test_a_40_word_query_is_kept_and_one_past_the_limit_refused():
    assert text.parse_query("giraffe " * 40, "") == ("giraffe",) * 40
    with pytest.raises(InputError, match="2001 characters; the limit is 2000"):
        text.parse_query("a" * 2001, "")


@pytest.mark.parametrize(
    ("query", "mirrored"),
    [
        ("left man in bright shirt", "right man in bright shirt"),
        ("left of the rightmost cup", "right of the leftmost cup"),
        ("topleft donut on the righthand side", "topright donut on the lefthand side"),
        ("upright leftover copyright cleft", "upright leftover copyright cleft"),
    ],
)
def test_mirroring_swaps_only_the_sides(query, mirrored):
    assert text.mirror_words(tuple(query.split())) == tuple(mirrored.split())


@given(st.lists(st.sampled_from(["left", "right", "most", "top", "b", "up", " "])).map("".join))
def test_mirroring_twice_changes_nothing(query):
    words = tuple(query.split())
    assert text.mirror_words(text.mirror_words(words)) == words


@pytest.mark.parametrize(
    "query",
    [
        *["donut at 3 o'clock", "9:00 donut", "three o clock", "donut at nine", "3pm pizza"],
        *["man right behind the dog", "right in front", "cup right side up", "food left on plate"],
        *["rite zebra", "rihgt cow", "lft man", "guy on r", "rith", "farrightman", "lefty"],
        *["half past two slice", "four thirty donut", "man on write"],
        *["north-east donut", "sign that says stop", "perro a la izquierda", "左 猫"],
    ],
)
def test_a_doubtful_query_is_not_mirrored(query):
    assert not can_mirror(text.split_words(query))


@pytest.mark.parametrize(
    "query",
    [
        *["left man in bright shirt", "man on the right in red", "2nd from right", "left clock"],
        *["red circle right of the square", "topleft traffic light", "two dogs", "zebra right"],
    ],
)
def test_a_plain_query_is_mirrored(query):
    assert can_mirror(text.split_words(query))
