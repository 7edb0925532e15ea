import dataclasses
import itertools

import hypothesis
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from hypothesis import strategies as st
from PIL import Image, ImageColor, ImageDraw

from crec_jax import drawing
from crec_jax.errors import InputError
from crec_jax.reporting import fonts
from crec_jax.result import Check, Result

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


def found(*boxes, query="cups"):
    return Result(query, True, 0.9, boxes[0], boxes[0], None, list(boxes), [0.9] * len(boxes))


def where(picture, place):
    return (np.asarray(picture)[:200] == ImageColor.getrgb(drawing.color(place))).all(-1)


def test_every_box_of_a_query_has_its_colour():
    picture = drawing.draw_results(GREY, [rejected("red"), found(BOX, (400, 20, 600, 180)), FOUND])
    assert where(picture, 0)[148, 110:290].any()
    assert where(picture, 0)[178, 410:590].all()
    assert not where(picture, 1)[:, 350:].any()


@hypothesis.given(st.lists(st.tuples(*[st.integers(-2, 2)] * 4), min_size=2, max_size=5))
def test_boxes_that_coincide_all_show_on_every_side(shifts):
    picture = drawing.draw_results(GREY, [found(tuple(np.add(BOX, shift))) for shift in shifts])
    for place in range(len(shifts)):
        mine = where(picture, place)
        assert all(x.any() for x in (mine[140:, 110:290], mine[45:155, 290:], mine[45:155, :110]))


@pytest.mark.parametrize("corner", [(0, 0), (300, 90), (620, 180), (620, 0)])
def test_small_objects_stay_in_view(corner):
    x, y = corner
    small = (x, y, x + 19, y + 19)
    picture = drawing.draw_results(GREY, [found(small), found((x, y, 639, 199)), found(small)])
    assert (np.asarray(picture)[y + 6 : y + 14, x + 6 : x + 14] == 128).all()
    assert all(where(picture, place).sum() > 400 for place in range(3))  # Each has its tag.


def test_a_script_is_drawn_in_a_font_that_has_it_or_spelt_in_latin(tmp_path, monkeypatch):
    builder, pen = FontBuilder(1000), TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((900, 0))
    pen.lineTo((450, 900))
    pen.closePath()
    builder.setupGlyphOrder([".notdef", "cat"])
    builder.setupCharacterMap({ord("猫"): "cat"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "cat": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "cat": (1000, 0)})
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": "Cats", "styleName": "Regular"})
    builder.save(path := str(tmp_path / "cats.ttf"))
    monkeypatch.setattr(fonts, "_installed", lambda: [__file__, path])
    assert fonts.legible("猫", 20)[1].getname()[0] == "Cats"
    dog, spelt = (drawing.draw_results(GREY, [found(BOX, query=x)]) for x in ("狗", "Gou"))
    assert dog == spelt
    assert fonts.legible("кошка", 20)[0] == "кошка"


@hypothesis.given(st.text(max_size=40))
def test_any_text_can_be_drawn(query):
    assert drawing.draw_results(GREY, [found(BOX, query=query)]).width == 640


def test_a_rejected_query_has_no_box_and_its_word_in_red():
    def red_span(word):
        picture = drawing.draw_results(GREY, [rejected(word)])
        assert changed(picture) is None
        is_red = (np.asarray(picture)[200:, 45:] == (0xC6, 0x28, 0x28)).all(-1)  # Past the badge.
        return np.flatnonzero(is_red.any(0))[[0, -1]]

    assert red_span("red")[1] < red_span("cup")[0]


def struck(result):
    return [piece for piece, is_wrong in drawing.query_spans(result) if is_wrong]


def test_a_guess_is_not_struck_out():
    guess = dataclasses.replace(rejected("red"), mismatch_is_trained=False)
    assert (struck(rejected("red")), struck(guess)) == (["red"], [])
    assert drawing.draw_results(GREY, [guess]) == drawing.draw_results(GREY, [rejected(None)])


@pytest.mark.parametrize("mismatch", ["umbrela", "umbrella"])
def test_a_corrected_word_is_struck_out_as_it_was_typed(mismatch):
    corrections = {"umbrela": "umbrella"}
    assert struck(
        Result("red Umbrela", False, 0.1, None, BOX, mismatch, corrections=corrections)
    ) == ["Umbrela"]


def test_a_caption_says_how_the_query_was_read(monkeypatch):
    written = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, xy, text, *__: written.append(text))
    unread = Result(
        "xqzzy", False, 0, None, BOX, None, unchecked=["xqzzy"], status="not_understood"
    )
    typo = dataclasses.replace(FOUND, corrections={"cupp": "cup"}, can_reject=False)
    picture = drawing.draw_results(GREY, [unread, typo])
    assert not (np.asarray(picture) == (0xC6, 0x28, 0x28)).all(-1).any()
    text = "".join(written)
    assert "xqzzy  not understoodNot checked: xqzzy." in text
    assert 'Read "cupp" as "cup". This model can\'t reject a query.' in text
    assert "not found" not in text


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"boxes": [BOX], "scores": [0.38]}, "box 38%"),
        ({"boxes": [BOX, BOX], "scores": [0.9, 0.6]}, "2 boxes, 60% to 90%"),
        ({"boxes": [BOX, BOX], "scores": [1.0, 0.99]}, "2 boxes, 99%"),
        ({"found": False, "status": "not_found", "probability": 0.4}, "not found, match 40%"),
    ],
)
def test_a_caption_names_its_percentage(monkeypatch, change, status):
    written = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, xy, text, *__: written.append(text))
    drawing.draw_results(GREY, [dataclasses.replace(FOUND, **change)])
    assert f"  {status}" in written


def test_a_crowd_is_not_hidden_by_its_numbers():
    corners = [(x, y) for y in range(40, 190, 16) for x in range(0, 630, 16)]
    picture = drawing.draw_results(GREY, [found(*((x, y, x + 13, y + 13) for x, y in corners))])
    assert len(corners) == 400
    assert all(where(picture, 0)[y, x] for x, y in corners)
    assert all(picture.getpixel((x + 7, y + 7)) == (128, 128, 128) for x, y in corners)
    assert where(picture, 0)[:40].sum() > 400  # The first box has the number.


def test_a_tree_has_a_bar_as_long_as_each_probability():
    leaves = (Check("noun", "cup", 1.0), Check("attribute", "red", 0.25))
    top = drawing.draw_results(GREY, [FOUND]).height
    picture = drawing.draw_results(GREY, [FOUND], trees=[Check("object", "red cup", 0.5, leaves)])
    lengths = (np.asarray(picture)[top:, 400:] == (0x5F, 0x68, 0x73)).all(-1).sum(1)
    bars = [length for length, _ in itertools.groupby(lengths) if length > 5]
    assert np.divide(bars, max(bars)) == pytest.approx([0.5, 1, 0.25], abs=0.02)
    with pytest.raises(InputError, match="0 trees; expected 1"):
        drawing.draw_results(GREY, [FOUND], trees=[])


@hypothesis.settings(max_examples=15)
@hypothesis.given(st.text(max_size=40), st.integers(0, 30), st.sampled_from([None, 64]))
def test_any_tree_can_be_drawn(text, depth, side):
    tree = Check("noun", text, 0.0)
    for _ in range(depth):
        tree = Check("not", "not", 1.0, (tree,))
    plain, picture = (drawing.draw_results(GREY, [FOUND], side, trees=x) for x in (None, [tree]))
    assert picture.crop((0, 0, *plain.size)) == plain
    assert picture.height > plain.height + 10 * depth


@pytest.mark.parametrize("word", ["word ", "word"])
def test_a_long_query_wraps(word):
    long = Result(word * 40, True, 0.9, BOX, BOX, None)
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
