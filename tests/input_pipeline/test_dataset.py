import dataclasses

import pytest

from input_pipeline.dataset import check_photos, split_records
from input_pipeline.errors import InputError
from input_pipeline.sources.scene_queries import scene_records

SCENES = scene_records("train", 60, 1, 0)


def photos(rows):
    return {row.photo for row in rows}


def test_training_photos_of_an_evaluation_split_are_dropped_and_counted(caplog):
    val = [dataclasses.replace(row, split="val") for row in SCENES[:6:2]]
    dataset = split_records(SCENES + val, "train", 0.2)
    assert "Dropped 3 training photos (6 rows)" in caplog.text
    assert dataset.evaluation == {"val": val}
    assert len(photos(dataset.holdout)) == 11
    assert photos(dataset.train) == photos(SCENES) - photos(val) - photos(dataset.holdout)


def test_a_small_data_set_is_trained_on_whole():
    assert split_records(SCENES[:20], "train", 0.2).train == SCENES[:20]


def test_a_missing_training_split_is_named():
    with pytest.raises(InputError, match="no 'trainval' split, only: train"):
        split_records(SCENES, "trainval", 0)


def test_a_box_outside_its_photo_is_named_unless_it_is_rounding():
    check_photos([dataclasses.replace(SCENES[0], box=(0, 0, 129, 50))])
    with pytest.raises(InputError, match=r"row 7: .* outside its 128 x 128"):
        check_photos([dataclasses.replace(SCENES[0], box=(0, 0, 140, 50), origin="row 7")])
