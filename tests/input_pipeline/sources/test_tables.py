import csv
import dataclasses
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from input_pipeline.errors import InputError
from input_pipeline.sources import read_annotations
from input_pipeline.text import split_words

HEADER = "image,query,x1,y1,x2,y2\n"
CLEAN = "image,query,x1,y1,x2,y2,split\na.jpg,red café,10.5,20,1234,60,train\nb.jpg,a dog,,,,,val\n"
BOX = (10.5, 20, 1234, 60)
ROW = {"image": "a.jpg", "query": "red café", "x1": 10.5, "y1": 20, "x2": 1234, "y2": 60}


@pytest.fixture
def clean(tmp_path):
    return [
        (str(tmp_path / "a.jpg"), "red cafe", BOX, "train", None),
        (str(tmp_path / "b.jpg"), "a dog", None, "val", None),
    ]


SAVED = {
    "clean": CLEAN,
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal comma": CLEAN.replace(",", ";").replace("10.5", "10,5"),
    "european thousands": CLEAN.replace(",", ";").replace("10.5", "10,5").replace("1234", "1.234"),
    "thousands": CLEAN.replace("1234", '"1,234"'),
    "thousands and decimals": CLEAN.replace("1234", '"1,234.00"'),
    "exponent": CLEAN.replace("1234", "1.234E+03"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": 'My "photos", 2024,,\n\n' + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,,\n  \n"),
    "capitals": CLEAN.replace("image,query,x1", "Image Path,QUERY,X1 (px)").replace(
        "val", "Validation"
    ),
    "typed split": CLEAN.replace("train", "Ｔrain."),
    "spaces": CLEAN.replace(",", " , "),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "data frame index": "," + CLEAN.replace("\na.", "\n0,a.").replace("\nb.", "\n1,b."),
    "R's NA": CLEAN.replace(",,,,,", ",NA,NA,NA,NA,"),
    "line break in a cell": CLEAN.replace("red café", '"red,\ncafé"'),
    "joined files": CLEAN.replace("\nb.", "\n\ufeffimage,query,x1,y1,x2,y2,split\nb."),
    "a mask": CLEAN.replace("\n", ",mask\n", 1).replace("n\nb", "n," + "1 " * 10**5 + "\nb")[:-1]
    + ",",
    "windows path": CLEAN.replace("a.jpg", ".\\a.jpg"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_csv_as_people_save_it_gives_the_clean_records(write, plain, clean, name):
    assert plain(read_annotations([write("own.csv", SAVED[name])])) == clean


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("xmin,ymin,xmax,ymax", "10,20,40,60"),
        ("y_max,x_max,y_min,x_min", "60,40,20,10"),
        ("x0,y0,x1,y1", "10,20,40,60"),
        ("left,top,right,bottom", "10,20,40,60"),
        ("width,height,xmin,ymin,xmax,ymax", "640,480,10,20,40,60"),
        ("left,top,width,height", "10,20,30,40"),
        ("x,y,w,h", "10,20,30,40"),
        ("width,height,bbox_x,bbox_y,bbox_width,bbox_height", "640,480,10,20,30,40"),
        ("width,height,x,y,box_width,box_height", "640,480,10,20,30,40"),
        ("image_width,image_height,x,y,w,h", "640,480,10,20,30,40"),
        ("cx,cy,width,height", "25,40,30,40"),
        ("box_xyxy", '"[10, 20, 40, 60]"'),
        ("bbox_xywh", "10 20 30 40"),
        ("box_cxcywh", '"(25.0,40.0,30.0,40.0)"'),
    ],
)
def test_column_names_give_the_convention(write, names, cells):
    [record] = read_annotations([write("own.csv", f"image,query,{names}\na.jpg,cat,{cells}")])
    assert (record.box, record.split) == ((10, 20, 40, 60), "train")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "expected a header"),
        ("a.jpg,cat,1,2,30,40\n", "expected a header"),
        (HEADER, "no records"),
        ('image,query,bbox\na.jpg,cat,"1,2,3,4"', "line 1: the column names must say"),
        ("image,query,width,height,xmin,ymin,xmax,ymx\n", "line 1: the column names must say"),
        ("image,query,x1,y1,x2,y2,X1\n", "two columns named"),
        ("image,text,caption,x1,y1,x2,y2\n", "could be the query"),
        (HEADER + "\na.jpg,cat,1,2,,40", "line 3.*four numbers"),
        (HEADER + "a.jpg,cat", "line 2: the row has 2 cells"),
        (HEADER + "a.jpg,cat, left,1,2,30,40", "line 2: the row has 7 cells"),
        (HEADER + "a.jpg,cat, left,,,,", "line 2.*four numbers"),
        ("image,x1,y1,x2,y2,query,,\na.jpg,1,2,30,40,cat, left,", "line 2: the row has 8 cells"),
        (HEADER + 'a.jpg,"cat,1,2,30,40\nb.jpg,dog,,,,', "line 2: not valid CSV"),
        (HEADER + "a.jpg,,1,2,30,40", "line 2: query is ''"),
        (HEADER + ",cat,1,2,30,40", "line 2: image is ''"),
        (HEADER + "a.jpg,#NAME?,1,2,30,40", "spreadsheet's error"),
        (HEADER + "a.jpg,cat,#N/A,#N/A,#N/A,#N/A", "not a number"),
        (HEADER + "a.jpg,cat,1,2,30%,40", "x2 is '30%'"),
        (HEADER + "a.jpg,cat,0.1,0.2,0.5,0.9", "not fractions"),
        (HEADER + "a.jpg,cat,-0.001,0.2,1.002,0.9", "not fractions"),
        ("image,query,width,height,x,y,w,h\n", "either 'width' or 'w'"),
        ("image,query,x,y,obj_w,obj_h,width,height\n", "--columns width=obj_w,height=obj_h"),
        (HEADER + 'a.jpg,"cat,1,2,30,40\nb.jpg,dog",5,6,30,40', "line 2.*stray quote"),
        ("image,query,x1,y1,x2,y2,box_xywh\na.jpg,cat,5,6,30,40,", "line 2.*y2 holds"),
        ("image,query,box_xyxy,x,y,w,h\na.jpg,cat,,5,6,30,40", "line 2.*x, y, w, h holds"),
        (CLEAN.replace("é", "e").encode("utf-16-le"), "not UTF-8"),
        (HEADER + "a.jpg,cat,0,0,0,0", "Leave the box empty"),
        (HEADER + "a.jpg,cat,50,50,20,20", "no area"),
        (HEADER + 'a.jpg,cat,1,2,"1,234",40', "thousands separator"),
        (HEADER.replace(",", ";") + "a.jpg;cat;1;2;1.234;40", "thousands separator"),
        (HEADER + "https://example.org/a.jpg,cat,,,,", "neither a file's path"),
        (HEADER + "a/000000000009.jpg,cat,,,,\nb/000000000009.jpg,cat,,,,", "both named as COCO"),
        (CLEAN.replace("val", ""), "line 3: split is ''"),
        (CLEAN.encode("cp1252"), "line 2: the text is not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_doubtful_csv_is_refused_with_its_cause(write, content, cause):
    with pytest.raises(InputError, match=rf"own\.csv.*{cause}"):
        read_annotations([write("own.csv", content)])


@pytest.mark.parametrize("empty", [dict.fromkeys(("x1", "y1", "x2", "y2")), {}, {"box_xywh": []}])
def test_json_lines_and_a_json_list(write, plain, clean, empty):
    rows = [
        ROW | {"split": "train"},
        {"split": "val", "image": "b.jpg", "query": "a\u2028dog"} | empty,
    ]
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert plain(read_annotations([write("own.jsonl", "\ufeff" + lines)])) == clean
    assert plain(read_annotations([write("own.json", rows)])) == clean


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"image": "a.jpg"', "not valid JSON"),
        ("[1]", "expected an object"),
        ('{"image": "a.jpg", "query": "cat", "bbox": [1, 2, 3, 4]}', "column names must say"),
        ('{"image": "a.jpg", "query": "a", "box_xyxy": null, "bbox": [1, 2, 3, 4]}', "bbox holds"),
        ('{"image": "a.jpg", "query": "cat", "x1": 5}', "four numbers"),
        ('{"image": "a.jpg", "query": "cat", "box_xyxy": [1, 2, 3]}', "four numbers"),
        ('{"image": "a.jpg", "query": ["cat", "dog"], "box_xyxy": null}', "expected some text"),
        (json.dumps(ROW | {"x1": True}), "not a number"),
    ],
)
def test_a_bad_json_line_is_named(write, line, cause):
    with pytest.raises(InputError, match=rf"own\.jsonl, line 2.*{cause}"):
        read_annotations([write("own.jsonl", f"{json.dumps(ROW)}\n{line}\n")])


@pytest.mark.parametrize("count", range(4))
def test_none_one_or_several_boxes(write, count):
    boxes = tuple((10 * i, 2.5, 50, 60) for i in range(count))
    row = {"image": "a.jpg", "query": "cats", "boxes_xyxy": boxes}
    table = f'image,query,boxes_xyxy\na.jpg,cats,"{json.dumps(boxes)}"'
    for path in write("own.jsonl", row), write("own.csv", table):
        [record] = read_annotations([path])
        assert (record.boxes, record.box) == (boxes, boxes[0] if boxes else None)
        assert dataclasses.replace(record, box=None) == record.with_boxes([])


@pytest.mark.parametrize(
    "content",
    [
        {"train": [ROW]},
        {"version": 2, "annotations": [ROW]},
        {"0": ROW},
        {name: {"0": cell} for name, cell in ROW.items()},
        {name: [cell] for name, cell in ROW.items()},
        {"columns": list(ROW), "index": [0], "data": [list(ROW.values())]},
        ROW,
    ],
)
def test_json_as_scripts_and_data_frames_save_it(write, plain, clean, content):
    assert plain(read_annotations([write("own.json", content)])) == clean[:1]


@pytest.mark.parametrize("filler", ["x", "?", "1 "])
@pytest.mark.parametrize("place", range(4))
def test_a_message_echoes_at_most_a_line_of_a_cell(write, filler, place):
    cells = ["a.jpg", "cat", "5 6 30 40", "a.jpg"]
    cells[place] = filler * 1999
    table = f"image,query,box_xyxy,{cells.pop()}\n{','.join(cells)},\n,,,!"
    with pytest.raises(InputError) as caught:
        read_annotations([write("own.csv", table)])
    assert filler * 101 not in str(caught.value)


def test_a_row_without_a_split_does_not_slip_into_training(write):
    with pytest.raises(InputError, match=r"row \[1\]: the split is missing"):
        read_annotations([write("own.json", [ROW | {"split": "val"}, ROW])])


def test_an_unknown_column_is_reported(write, caplog):
    read_annotations([write("own.csv", CLEAN.replace("split", "splt"))])
    assert "ignored the columns 'splt'" in caplog.text


def test_photo_keys_match_across_files_only_when_the_photos_do(write, coco_folder):
    names = ["1.jpg", "202401151230.jpg", "../photos/COCO_train2014_000000000009.jpg"]
    table = HEADER + "".join(f"{name},cat,,,,\n" for name in names)
    records = read_annotations([write("a/own.csv", table), write("b/own.csv", table)])
    assert len({record.photo for record in records}) == 5
    assert records[2].photo.key == 9
    assert records[2].photo.size() == (640, 200)
    with pytest.raises(InputError, match=r"a/1\.jpg: No such file"):
        records[0].photo.load()


@given(
    queries=st.lists(
        st.text("ab ,;\t\"'\n=<>(é", max_size=5).filter(split_words), min_size=1, max_size=4
    ),
    corner=st.integers(0, 500_000),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_whatever_the_csv_module_writes_is_read(
    tmp_path_factory, queries, corner, delimiter, quoting
):
    box = (corner / 100, 2.5, 6000, 40)
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, quoting=quoting)
    writer.writerows([HEADER.strip().split(","), *(["a.jpg", query, *box] for query in queries)])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(stream.getvalue().encode())
    records = read_annotations([path])
    assert [(r.query, r.box) for r in records] == [(split_words(q), box) for q in queries]
