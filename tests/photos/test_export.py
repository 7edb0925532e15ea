import numpy as np
import pytest

from crec_jax.inference import calibration
from crec_jax.inference.workdir import TrainedModel
from crec_jax.photos import rebuild
from crec_jax.photos.export import export
from input_pipeline.records import Record
from input_pipeline.sources.instances import Instance, PhotoInstances
from input_pipeline.sources.photos import CocoPhoto

MAN, CUP, SLEEVE = (0, 0, 50, 100), (60.04, 60, 70, 70), (0, 20, 10, 60)


def row(photo, box):
    return Record(CocoPhoto(photo, None), ("it",), box, "train")


def test_a_box_is_peoples_if_an_expression_or_coco_has_it_on_that_photo():
    instances = {1: PhotoInstances((100, 100), [Instance(0, CUP, 47, "cup", False)])}
    is_drawn = rebuild.is_drawn([row(1, MAN)], instances)
    assert is_drawn(row(1, MAN))
    assert is_drawn(row(1, (60, 60, 70, 70)))
    assert not any(map(is_drawn, [row(1, SLEEVE), row(2, MAN), row(1, None)]))


def test_the_weights_load_as_float32_and_only_drawn_boxes_calibrate(
    tiny_workdir, tmp_path, monkeypatch
):
    drawn, fitted = [], []

    def is_drawn(record):
        if record.box and len(drawn) < 3:
            drawn.append(record)
        return record in drawn

    def with_boxes(self, box_logit, *_):
        fitted.append(len(box_logit))
        return self._replace(box_shift=fitted[-1])

    monkeypatch.setattr(calibration.Calibration, "with_boxes", with_boxes)
    export([tiny_workdir], tmp_path, is_drawn)
    before, after = TrainedModel.load(tiny_workdir), TrainedModel.load(tmp_path)
    assert after.calibration.box_shift == 3 < fitted[0]
    assert after.calibration.shift == pytest.approx(before.calibration.shift, abs=0.05)
    for path, x in before.weights.items():
        assert after.weights[path].dtype == np.float32
        np.testing.assert_allclose(after.weights[path], x, rtol=1e-3, atol=1e-6)
