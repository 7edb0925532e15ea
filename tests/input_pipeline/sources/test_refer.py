import os
import pickle

import pytest

from input_pipeline.errors import InputError
from input_pipeline.sources import read_annotations
from input_pipeline.sources.instances import read_instances


@pytest.fixture
def instances_file(write, instances):
    return write("instances.json", instances)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_refer_pickle(write, instances_file, references, expected, plain, protocol):
    path = write("refs(unc).p", pickle.dumps(references, protocol))
    assert plain(read_annotations([path])) == expected


def test_python_2_byte_strings_are_text(write, instances_file, expected, plain):
    python_2 = (
        b"(lp0\n(dS'image_id'\nI9\nsS'ann_id'\nL71L\nsS'split'\nS'train'\n"
        b"sS'sentences'\n(l(dS'sent'\nS'man in caf\\xc3\\xa9'\nsasa."
    )
    assert plain(read_annotations([write("refs(umd).p", python_2)])) == [expected[1]]


def test_a_pickle_runs_no_code(write, instances_file, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match="mkdir, and no code is run"):
        read_annotations([write("refs(unc).p", pickle.dumps([MakesAFolder()]))])
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "content", [b"", b"<html>", pickle.dumps([{"a": 1}])[:-4], pickle.dumps({})]
)
def test_a_damaged_pickle_is_named(write, instances_file, content):
    with pytest.raises(InputError, match=r"refs\(unc\)\.p"):
        read_annotations([write("refs(unc).p", content)])


def test_grefcoco(write, instances_file, references, expected, plain, caplog):
    man, dog, puppy = references
    rows = [
        man | {"ann_id": [71], "file_name": "COCO_train2014_000000000009_3.jpg"},
        dog,
        puppy | {"image_id": 9, "ann_id": [71, 72]},
        dog | {"ann_id": [-1], "category_id": [-1], "sentences": [{"sent": "cat"}, {"sent": "?"}]},
    ]
    records = read_annotations([write("grefs(unc).json", rows)])
    assert plain(records[:3] + records[6:]) == [*expected[:3], (9, "cat", None, "train", None)]
    assert [row.boxes for row in records[3:6]] == [(expected[0][2], expected[2][2])] * 3
    assert "left out 1 queries without a word" in caplog.text


def test_references_need_their_own_instances(write, instances, references):
    path = write("grefs(unc).json", [references[0] | {"ann_id": 73}])
    with pytest.raises(InputError, match=r"instances\.json, which is missing"):
        read_annotations([path])
    write("instances.json", instances)
    with pytest.raises(InputError, match=r"ref \[0\]: ann_id is 73; expected an object of image 9"):
        read_annotations([path])


def test_instances(write, instances):
    instances["annotations"][1]["iscrowd"] = 1
    instances["images"].append({"id": 30, "width": 5, "height": 6})
    photos = read_instances(write("instances.json", instances))
    assert photos[9].size == (640, 200)
    assert photos[9].objects == [
        (71, (103.93, 9.99, 238.15, 187.41), 1, "person", False),
        (72, (400, 50, 640, 200), 18, "dog", True),
    ]
    assert (photos[30].size, photos[30].objects) == ((5, 6), [])


@pytest.mark.parametrize("field", ["image_id", "category_id"])
def test_an_instance_that_points_nowhere_is_named(write, instances, field):
    instances["annotations"][2][field] = 404
    with pytest.raises(InputError, match=rf"annotations\[2\]: {field} is 404"):
        read_instances(write("instances.json", instances))
