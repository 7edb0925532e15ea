import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from input_pipeline.errors import InputError
from input_pipeline.records import AttributeType, Record
from input_pipeline.sources import files, read_annotations
from input_pipeline.sources.photos import CocoPhoto
from input_pipeline.sources.simrec import pair_row

PLAIN = {"iid": 9, "bbox": [10, 20, 30, 40], "refs": ["left man"]}
TRUE = PLAIN | {
    "query": ["left", "man"],
    "neg": ["right", "man"],
    "atts": ["left"],
    "att_pos": 0,
    "att_id": 4,
    "cf_id": 0,
}
FALSE = TRUE | {"bbox": [0, 0, 0, 0], "query": TRUE["neg"], "neg": TRUE["query"], "cf_id": 1}


def test_each_sentence_is_a_record(write, expected, plain):
    rows = {
        "train": [
            {
                "iid": 9,
                "bbox": [103.93, 9.99, 134.22, 177.42],
                "cat_id": 1,
                "refs": ["Left man", "man in café"],
            },
            {"iid": "9", "bbox": ["400", 50, 240, 150], "cat_id": 18.0, "refs": "dog"},
        ],
        "val": [
            {
                "iid": 25,
                "bbox": [0.5, 333.33, 20.25, 300.01],
                "cat_id": 18,
                "refs": [["the", "small", "dog"], "puppy", "Dog, bottom left"],
            }
        ],
    }
    path = write("a.json", dict(reversed(rows.items())))
    records = read_annotations([path])
    assert plain(records) == expected
    assert records[2].origin == f"{path}, train[1]"
    assert records[0].photo is records[2].photo


@pytest.mark.parametrize("as_text", [False, True])
def test_a_pair_is_two_records(write, as_text):
    rows = [TRUE | {"negs": ["top man"]}, FALSE]
    if as_text:
        rows = [row | {k: " ".join(row[k]) for k in ("query", "neg", "atts")} for row in rows]
    photo, left, right = CocoPhoto(9, None), ("left", "man"), ("right", "man")
    kind = AttributeType.ABSOLUTE_LOCATION
    assert read_annotations([write("a.json", {"val": rows})]) == [
        Record(photo, left, (10, 20, 40, 60), "val", (right, ("top", "man")), 0, kind),
        Record(photo, right, None, "val", (left,), 0, kind),
    ]


@pytest.mark.parametrize(
    ("query", "neg", "position", "word"),
    [
        ("white / off - white pillow", "white / off - white dog", 5, "pillow"),
        ("t-shirt in red", "t-shirt in blue", 2, "red"),
        ("a light-blue car", "a light-green car", 1, "blue"),
        ("a dog ' s paw", "a dog ' s tail", 4, "paw"),
        ("a dog ' s paw", "a cat ' s paw", 1, "dogs"),
        ("man . shirt", "man blue shirt", 1, None),
    ],
)
def test_the_attribute_stays_on_its_word(write, query, neg, position, word):
    row = TRUE | {"query": query.split(), "neg": neg.split(), "att_pos": position}
    [record] = read_annotations([write("a.json", {"val": [row]})])
    index = record.attribute_index
    assert (None if index is None else record.query[index]) == word


WORDS = st.lists(st.text("abcxyz019", min_size=1, max_size=5), min_size=1, max_size=6).map(tuple)
SPANS = st.lists(st.integers(3 * 10**6, 10**9), min_size=2, max_size=2, unique=True).map(sorted)


@st.composite
def pair_records(draw):
    query, (x1, x2), (y1, y2) = draw(WORDS), draw(SPANS), draw(SPANS)
    return Record(
        CocoPhoto(draw(st.integers(0, 600_000)), None),
        query,
        draw(st.sampled_from([None, (x1 / 1e6, y1 / 1e6, x2 / 1e6, y2 / 1e6)])),
        "train",
        tuple(draw(st.lists(WORDS, max_size=3))),
        draw(st.none() | st.integers(0, len(query) - 1)),
        draw(st.none() | st.sampled_from(AttributeType)),
        draw(st.none() | st.integers(0, 90)),
    )


@given(records=st.lists(pair_records(), min_size=1, max_size=3))
def test_pair_row_is_the_inverse_of_reading(tmp_path_factory, records):
    path = tmp_path_factory.getbasetemp() / "inverse.json"
    path.write_text(json.dumps({"train": [pair_row(r, r.query) for r in records]}))
    assert read_annotations([path]) == records


def test_a_pair_file_keeps_every_box(write):
    [record] = read_annotations([write("pairs.json", {"val": [TRUE]})])
    record = record.with_boxes([(1, 2, 30, 40), (5, 6, 70, 80)])
    assert read_annotations([write("again.json", {"val": [pair_row(record, ("a",))]})]) == [record]


def test_pair_row_writes_the_authors_fields(write):
    true, false = read_annotations([write("a.json", {"val": [TRUE, FALSE]})])
    assert pair_row(true, true.query) == TRUE
    assert pair_row(false, true.query) == FALSE | {"atts": ["right"]}


@pytest.mark.parametrize("name", ["day 1/cat.png", "sub/000000000025.jpg"])
def test_pairs_from_own_data_find_their_photos_with_the_same_images_folder(write, tmp_path, name):
    (tmp_path / "pictures").mkdir()
    write(f"pictures/{name}", b"the photo")
    table = write("own.csv", f"image,query,x1,y1,x2,y2\n{name},cat,1,2,30,40\n")
    [original] = read_annotations([table])
    row = pair_row(original, original.query)
    assert row["image"] == name
    pairs = write("elsewhere/pairs.json", {"train": [row]})
    first, second = read_annotations([table, pairs], tmp_path / "pictures")
    assert first == second
    assert second.photo.read() == b"the photo"


def test_photos_are_found_under_either_coco_name(write, coco_folder, monkeypatch):
    path = write("a.json", {"train": [PLAIN, PLAIN | {"iid": 25}, PLAIN | {"iid": 7}]})
    monkeypatch.chdir(coco_folder.parent)
    records = pickle.loads(pickle.dumps(read_annotations([path], coco_folder.name)))
    monkeypatch.chdir(coco_folder)
    assert [r.photo.size() for r in records[:2]] == [(640, 200), (427, 640)]
    with pytest.raises(InputError, match=r"neither COCO_train2014_000000000007\.jpg nor 0+7\.jpg"):
        records[2].photo.load()
    with pytest.raises(InputError, match="--images"):
        read_annotations([path])[0].photo.load()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("man", "expected an object"),
        ({"bbox": [1, 2, 3, 4], "refs": ["a"]}, "'iid' is missing"),
        (PLAIN | {"iid": 9.5}, "iid is 9.5"),
        (PLAIN | {"iid": -1}, "iid is -1"),
        (PLAIN | {"iid": True}, "iid is True"),
        (PLAIN | {"bbox": [1, 2, 3]}, "four numbers"),
        (PLAIN | {"bbox": "1234"}, "four numbers"),
        (PLAIN | {"bbox": [1, 2, 0, 4]}, "no area"),
        (PLAIN | {"bbox": [1, 2, float("nan"), 4]}, "four numbers"),
        (PLAIN | {"refs": []}, "at least one sentence"),
        (PLAIN | {"refs": ["?"]}, "is empty"),
        (PLAIN | {"refs": [None]}, "text or a list of words"),
        (PLAIN | {"query": "man"}, "'cf_id' is missing"),
        (TRUE | {"cf_id": 2}, "from 0 to 1"),
        (TRUE | {"att_id": 0}, "from 1 to 7"),
        (TRUE | {"att_pos": 2}, "from 0 to 1"),
        (FALSE | {"cf_id": 0}, "no area"),
    ],
)
def test_a_bad_row_is_named(write, row, cause):
    with pytest.raises(InputError, match=rf"a\.json, val\[1\].*{cause}"):
        read_annotations([write("a.json", {"val": [PLAIN, row]})])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '{"train": [\n{"iid": 9,', "line 2.*not valid JSON"),
        ("a.json", '{"train": [], "train": []}', "'train' appears twice"),
        ("a.json", '{"a":\n1}\n{"a": 2}', "line 3.*Extra data"),
        ("a.json", "[" * 20_000, "recursion"),
        ("a.json", {"train": []}, "no records"),
        ("a.json", {"train": 3}, "found 'train'"),
        ("a.json", 3, "expected an object"),
        ("a.json", [PLAIN], "no splits"),
        ("a.json", {"images": [], "annotations": []}, "no records"),
        ("a.xlsx", b"PK", "CSV UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named(write, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_annotations([write(name, content)])


def test_missing_repeated_and_oversized_files_are_refused(write, tmp_path, monkeypatch):
    path = write("a.json", {"val": [PLAIN]})
    for missing in ("b.json", "packed"):
        with pytest.raises(InputError, match=f"{missing}: No such file"):
            read_annotations([tmp_path / missing])
    with pytest.raises(InputError, match=r"without dataset_info\.json"):
        read_annotations([tmp_path])
    with pytest.raises(InputError, match="given twice"):
        read_annotations([path, f"{tmp_path}/./a.json"])
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="the limit is 10"):
        read_annotations([path])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1 .\0é", max_size=4),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=5,
)


@given(
    field=st.sampled_from([*TRUE, "negs", "image", "cat_id"]),
    value=JSON,
    base=st.sampled_from([PLAIN, TRUE]),
)
def test_any_value_in_any_field_is_read_or_named(tmp_path_factory, field, value, base):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps({"val": [base | {field: value}]}))
    try:
        records = read_annotations([path])
    except InputError as error:
        assert "val[0]" in str(error)
    else:
        assert all(record.query for record in records)


def test_the_refcoco_sample(shared_data):
    folder = shared_data / "refcoco-photos"
    records = read_annotations([folder / "refcoco.json"], folder / "images")
    assert [sum(r.split == s for r in records) for s in ("train", "val")] == [7969, 769]
    pairs = read_annotations([folder / "checked_pairs.json"])
    assert sum(r.is_counterfactual for r in pairs) == 399
    for record in pairs:
        edits = [i for i, word in enumerate(record.query) if word != record.counterparts[0][i]]
        assert edits == [record.attribute_index]
