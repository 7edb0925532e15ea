import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from input_pipeline import boxes
from input_pipeline.errors import InputError

SPANS = st.lists(st.integers(0, 30), min_size=2, max_size=2, unique=True).map(sorted)
BOXES = st.tuples(SPANS, SPANS).map(lambda s: (s[0][0], s[1][0], s[0][1], s[1][1]))


def pixels(box):
    return {(x, y) for x in range(box[0], box[2]) for y in range(box[1], box[3])}


@given(BOXES, BOXES)
def test_iou_is_the_share_of_common_pixels(first, second):
    a, b = pixels(first), pixels(second)
    assert boxes.iou(first, second) == pytest.approx(len(a & b) / len(a | b))


def test_iou_broadcasts_and_gives_zero_for_boxes_without_area():
    several = np.array([[0, 0, 2, 2], [1, 0, 3, 2], [0, 0, 0, 0], [2, 2, 0, 0]])
    assert boxes.iou(several, [0, 0, 2, 2]) == pytest.approx([1, 1 / 3, 0, 0])
    assert boxes.iou(several[:, None], several)[2].tolist() == [0, 0, 0, 0]


@given(st.tuples(*[st.integers(0, 64_000)] * 4))
def test_a_box_is_the_same_in_either_convention(hundredths):
    x, y, width, height = hundredths
    box = boxes.from_xywh([value / 100 for value in hundredths])
    assert box == (x / 100, y / 100, (x + width) / 100, (y + height) / 100)
    assert boxes.from_xywh(boxes.to_xywh(box)) == box


@pytest.mark.parametrize("box", [(1, 1, 1, 5), (1, 5, 4, 2), (0, 0, np.nan, 5), (0, 0, np.inf, 5)])
def test_a_box_without_area_is_named(box):
    with pytest.raises(InputError, match=r"row 3: .* no area"):
        boxes.check_area(box, "row 3")


def test_rounding_past_the_edge_is_clipped():
    assert boxes.clip_to_photo((-0.5, -2, 641, 200.01), (640, 200), "") == (0, 0, 640, 200)
    assert boxes.clip_to_photo((1, 2, 3, 4), (640, 200), "") == (1, 2, 3, 4)


@pytest.mark.parametrize("box", [(-3, 0, 9, 9), (0, -3, 9, 9), (0, 0, 643, 9), (0, 0, 9, 203)])
def test_a_box_outside_its_photo_is_named(box):
    with pytest.raises(InputError, match=r"row 3: .* outside its 640 x 200 photo"):
        boxes.clip_to_photo(box, (640, 200), "row 3")


def test_a_box_that_clipping_would_empty_is_named():
    with pytest.raises(InputError, match="row 3"):
        boxes.clip_to_photo((640.5, 0, 641, 9), (640, 200), "row 3")


def test_a_frame_scales_shifts_and_mirrors():
    region, box = (0, 110, 320, 210), (40, 20, 140, 200)
    assert boxes.Frame((640, 200), region).to_canvas(box) == pytest.approx([20, 120, 70, 210])
    mirrored = boxes.Frame((640, 200), region, mirrored=True)
    assert mirrored.to_canvas(box) == pytest.approx([250, 120, 300, 210])
    assert mirrored.to_photo([-5, 0, 160, 320]) == pytest.approx([320, 0, 640, 200])


@given(BOXES, BOXES, st.tuples(st.integers(30, 900), st.integers(30, 900)), st.booleans())
def test_a_box_survives_the_round_trip_through_any_frame(box, region, size, mirrored):
    frame = boxes.Frame(size, region, mirrored)
    assert frame.to_photo(frame.to_canvas([box]))[0] == pytest.approx(box, abs=1e-9)
