import pytest

from crec_jax.reporting import text_only
from input_pipeline.records import Record
from input_pipeline.sources.photos import CocoPhoto


def pair(photo, true, false):
    return [
        Record(CocoPhoto(photo, None), tuple(text.split()), box, "val")
        for text, box in ((true, (0, 0, 5, 5)), (false, None))
    ]


def test_a_telltale_word_is_found():
    records = [row for photo in range(10) for row in pair(photo, "red cup", "mauve cup")]
    probabilities = text_only.cross_validate(records)
    assert (probabilities[1::2] > 0.7).all()
    assert (probabilities[::2] < 0.3).all()
    assert text_only.accuracy(records) == 100


def test_words_of_one_photo_are_not_learnt_from_that_photo():
    records = [row for p in range(10) for _ in range(5) for row in pair(p, f"a{p}", f"b{p}")]
    assert text_only.cross_validate(records) == pytest.approx([0.5] * 100, abs=1e-3)


def test_word_pairs_see_what_single_words_cannot():
    records = [
        row
        for photo in range(10)
        for row in pair(photo, "red bus", "red cow") + pair(photo, "brown cow", "brown bus")
    ]
    assert text_only.accuracy(records, word_pairs=False) == 50
    assert text_only.accuracy(records) == 100


def test_too_little_data_gives_no_figure():
    assert text_only.accuracy([]) is None
    assert text_only.accuracy(pair(1, "a", "b")) is None
    assert text_only.accuracy([pair(1, "a", "b")[0], pair(2, "a", "b")[0]]) is None


def test_a_fold_of_one_label_is_no_error():
    assert text_only.accuracy([pair(1, "a", "b")[0], pair(2, "a", "b")[1]]) == 0
