import collections

import numpy as np
import pytest
from scipy import ndimage

from crec_jax.reporting import text_only
from input_pipeline.mirroring import can_mirror
from input_pipeline.records import AttributeType
from input_pipeline.sources.scene_queries import scene_records
from input_pipeline.sources.scenes import COLORS, make_scene


@pytest.fixture(scope="module", params=[0.0, 0.125])
def anchor_share(request):
    return request.param


@pytest.fixture(scope="module")
def records(anchor_share):
    return scene_records("train", 400, 8, 0, anchor_share)


def fitting(query, things):
    """Reads the query afresh, as a person would."""
    looks, place = query, ()
    for start, word in enumerate(query):
        if word in ("on", "at", "left", "right", "above", "below"):
            looks, place = query[:start], query[start:]
            break
    things_named = [thing for thing in things if set(looks) <= set(thing[:4])]
    if not place:
        return things_named
    is_absolute = place[0] in ("on", "at")
    side = place[-1] if is_absolute else place[0]
    anchors = [(64, 64)] if is_absolute else [t.centre for t in things if t.shape == place[-1]]
    axis, sign = side not in ("left", "right"), -1 if side in ("left", "top", "above") else 1
    return [
        thing
        for thing in things_named
        if any(sign * (thing.centre[axis] - anchor[axis]) >= 0 for anchor in anchors)
    ]


def test_a_true_query_fits_its_box_alone_and_a_counterfactual_fits_nothing(records):
    for record in records:
        boxes = [thing.box for thing in fitting(record.query, record.photo.things)]
        assert boxes == ([record.box] if record.box else [])
        for other in record.counterparts:
            edits = [i for i, (a, b) in enumerate(zip(record.query, other, strict=True)) if a != b]
            assert edits == [record.attribute_index]
            assert bool(fitting(other, record.photo.things)) == record.is_counterfactual


def test_all_seven_types_are_edited(records, anchor_share):
    counts = collections.Counter(record.attribute_type for record in records)
    share = counts[AttributeType.RELATION_OBJECT] / len(records)
    assert share == pytest.approx(0.03 + 0.8 * anchor_share, abs=0.03)
    assert all(counts[kind] > 0.02 * (1 - anchor_share) * len(records) for kind in AttributeType)


def test_the_text_alone_gives_chance(records):
    assert text_only.accuracy(records) == pytest.approx(50, abs=2)


@pytest.mark.parametrize("index", range(20))
def test_the_picture_shows_the_things(index):
    scene = make_scene(f"test-{index}")
    pixels = np.asarray(scene.load())
    labels, count = ndimage.label((pixels != (30, 30, 36)).any(-1), np.ones((3, 3)))
    assert 3 <= count == len(scene.things) <= 5
    things = {thing.box: thing for thing in scene.things}
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        thing, drawn = things[columns.start, rows.start, columns.stop, rows.stop], labels == label
        assert (pixels[drawn] == COLORS[thing.color]).all()
        filled = ndimage.binary_fill_holes(drawn)
        assert (filled.sum() > drawn.sum()) == (thing.fill == "hollow")
        share = {"square": 1, "circle": np.pi / 4}.get(thing.shape, 0.5)
        assert filled[rows, columns].mean() == pytest.approx(share, abs=0.06)


def test_scenes_follow_the_seed_and_splits_share_none(records, anchor_share):
    def scenes(rows):
        return {row.photo.things for row in rows}

    assert scene_records("train", 5, 8, 0, anchor_share) == [
        row for row in records if int(row.photo.key.split("-")[-1]) < 5
    ]
    assert not scenes(records) & scenes(scene_records("val", 100, 1, 0))
    assert not scenes(records) & scenes(scene_records("train", 100, 1, 1))


def test_every_query_can_be_mirrored():
    assert all(can_mirror(row.query) for row in scene_records("train", 200, 8, 0))
