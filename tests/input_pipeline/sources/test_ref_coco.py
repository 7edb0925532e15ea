import json
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.datasets.ref_coco import ref_coco_dataset_builder as ref_coco

from input_pipeline.errors import InputError
from input_pipeline.sources import read_annotations


@pytest.fixture
def prepared(tmp_path, coco_folder, instances, references, write, monkeypatch, offline):
    """A folder written by TFDS's own `ref_coco` builder."""
    # Its writer imports TensorFlow only to name a dtype, and pycocotools only for the masks.
    monkeypatch.setattr(tfds.features.TensorInfo, "dtype", property(lambda self: self.np_dtype))
    monkeypatch.setattr(ref_coco, "_compute_mask", lambda *_: np.ones((2, 2)))
    objects = {item["id"]: item | {"area": 1} for item in instances["annotations"]}
    source = {"dataset": "refcocog", "dataset_partition": "google"}
    content = {
        "ref": [row | source | {"ann": objects[row["ann_id"]]} for row in references],
        "coco_anns": {
            info["id"]: {
                "info": info,
                "anns": [item for item in objects.values() if item["image_id"] == info["id"]],
            }
            for info in instances["images"]
        },
    }
    manual = write("manual/refcoco.json", content).parent
    shutil.copytree(coco_folder, manual / "coco_train2014")
    builder = ref_coco.Builder(
        config="refcocog_google", data_dir=tmp_path / "tfds", file_format="array_record"
    )
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(manual_dir=manual, try_download_gcs=False)
    )
    return builder.data_path


def test_ref_coco_gives_the_records_of_its_source(prepared, coco_folder, expected, plain):
    records = read_annotations([prepared])
    assert plain(records) == expected
    assert records[-1].photo.read() == (coco_folder / "000000000025.jpg").read_bytes()


def test_other_tfds_folders_are_refused(prepared):
    file = prepared / "dataset_info.json"
    info = json.loads(file.read_text())
    for content, cause in [
        (json.dumps(info | {"fileFormat": "tfrecord"}), "--file_format=array_record"),
        (json.dumps(info | {"name": "mnist"}), "data set mnist"),
        ("{", "Can't read the TFDS data set"),
    ]:
        file.write_text(content)
        with pytest.raises(InputError, match=cause):
            read_annotations([prepared])
