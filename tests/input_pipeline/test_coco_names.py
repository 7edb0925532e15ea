import json

from PIL import Image

from input_pipeline.sources import read_annotations


def test_a_table_finds_a_coco_photo_under_the_name_of_another_year(tmp_path):
    Image.new("RGB", (40, 30)).save(tmp_path / "COCO_train2014_000000000139.jpg")
    row = {"image": "000000000139.jpg", "query": "a cup", "box_xyxy": [2, 3, 20, 25]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    (record,) = read_annotations([tmp_path / "rows.jsonl"], tmp_path)
    assert record.photo.load().size == (40, 30)
