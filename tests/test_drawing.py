import numpy as np
import pytest
from PIL import Image

from crec_jax import drawing
from crec_jax.inference.result import Result

BOX = (100, 50, 300, 150)
FOUND = Result("red cup", True, 0.9, BOX, BOX, None)
GREY = Image.new("RGB", (640, 200), "grey")


def rejected(word):
    return Result("red cup", False, 0.1, None, BOX, word)


def changed(picture, photo=GREY):
    rows, columns = np.nonzero((np.asarray(picture)[: photo.height] != np.asarray(photo)).any(-1))
    return (columns.min(), rows.min(), columns.max(), rows.max()) if len(rows) else None


def test_a_box_is_drawn_where_it_is():
    assert changed(drawing.draw_results(GREY, [FOUND])) == BOX
    assert changed(drawing.draw_results(GREY, [FOUND], 320), GREY.resize((320, 100))) == (
        50,
        25,
        150,
        75,
    )
    assert GREY.getcolors() == [(640 * 200, (128, 128, 128))]


def test_a_rejected_query_has_no_box_and_its_word_in_red():
    def red_span(word):
        picture = drawing.draw_results(GREY, [rejected(word)])
        assert changed(picture) is None
        is_red = (np.asarray(picture)[200:, 45:] == (0xC6, 0x28, 0x28)).all(-1)  # Past the badge.
        return np.flatnonzero(is_red.any(0))[[0, -1]]

    assert red_span("red")[1] < red_span("cup")[0]


def test_a_long_query_wraps():
    long = Result("word " * 40, True, 0.9, BOX, BOX, None)
    short, wrapped = (drawing.draw_results(GREY, [result]) for result in (FOUND, long))
    assert wrapped.width == short.width
    assert wrapped.height > short.height + 50


@pytest.mark.parametrize("size", [(1, 1), (3, 5000), (5000, 3)])
def test_any_shape_of_photo_and_an_empty_box_can_be_drawn(size):
    empty = Result("cup", True, 0.6, (1, 1, 1, 1), (1, 1, 1, 1), None)
    assert 480 <= drawing.draw_results(Image.new("RGB", size), [empty, empty]).width <= 1600


def test_attention_is_bright_where_the_weight_is():
    regions = np.array([[0, 0, 320, 200], [320, 0, 640, 100], [320, 100, 640, 200]])
    picture = drawing.draw_attention(GREY, regions, np.array([0.25, 0.75, 0]), side=64)
    first, most, none = (picture.getpixel(xy)[0] for xy in [(10, 10), (50, 5), (50, 15)])
    assert none < first < most == 128
