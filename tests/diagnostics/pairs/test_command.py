import collections
import json

import pytest
from PIL import Image, ImageDraw

from crec_jax.diagnostics.suite import FACTORS
from crec_jax.main import main


@pytest.fixture
def write(tmp_path):
    """Writes a source file and blank photos."""

    def write(name, content, *photos, size=(100, 100)):
        for photo in photos:
            (tmp_path / photo).parent.mkdir(exist_ok=True)
            Image.new("RGB", size, "gray").save(tmp_path / photo)
        lines = content if isinstance(content, list) else [content]
        (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))
        return tmp_path / name

    return write


@pytest.fixture
def instances(write, tmp_path):
    """A red bus on the left of 1.png, and a blue one on the right of 2.png."""
    content = {"categories": [{"id": 6, "name": "Bus"}], "images": [], "annotations": []}
    for number, x, color in ((1, 5, "red"), (2, 60, "blue")):
        image, outline = Image.new("RGB", (100, 100), "gray"), [x, 9, x + 30, 9, x + 30, 49, x, 49]
        ImageDraw.Draw(image).polygon(outline, color if color == "red" else (30, 90, 220))
        image.save(tmp_path / f"{number}.png")
        row = {"id": number, "file_name": f"{number}.png", "width": 100, "height": 100}
        content["images"].append(row)
        row = {"id": number, "image_id": number, "category_id": 6, "bbox": [x, 9, 30, 40]}
        content["annotations"].append(row | {"segmentation": [outline]})
    return write("instances.json", content)


def answers(pairs):
    return {(s.photo.name.split("/")[-1], s.prompt): s.answer for p in pairs for s in p.sides}


def test_ones_own_coco_file(make, instances):
    pairs = make("--instances", instances)
    found = answers(pair for pair in pairs if pair.mode in ("prompt", "mined"))
    assert found["1.png", "Is the bus red?"] == "yes"
    assert found["2.png", "What color is the bus?"] == "blue"
    assert found["2.png", "Is the bus on the left side of the image?"] == "no"
    assert {pair.mode for pair in pairs} == {"prompt", "mined", "mirrored", "recolored"}
    assert {side.categories for pair in pairs for side in pair.sides} == {("bus",)}


def test_a_missing_photo_is_named_and_the_rest_is_kept(make, instances, tmp_path, caplog, capsys):
    (tmp_path / "2.png").unlink()
    assert {photo for photo, _ in answers(make("--instances", instances))} == {"1.png"}
    assert "left out 1 of 2" in caplog.text and "2.png" in caplog.text
    before = (tmp_path / "suite.jsonl").read_bytes()
    Image.new("RGB", (50, 50)).save(tmp_path / "1.png")
    assert main(["pairs", f"--instances={instances}", f"--output={tmp_path}/suite.jsonl"]) == 1
    assert "is 50 x 50, but its annotations are for 100 x 100" in capsys.readouterr().err
    assert (tmp_path / "suite.jsonl").read_bytes() == before


def test_seeds_limits_and_the_high_minimality_subset(make, tmp_path):
    pairs = make("--scenes=6", "--per-factor=2")
    assert make("--scenes=6", "--per-factor=2", "--seed=1") != pairs
    assert make("--scenes=6", "--per-factor=2") == pairs
    unmined = [(pair.photo, pair.factor) for pair in pairs if pair.mode != "mined"]
    assert max(collections.Counter(unmined).values()) == 2
    (tmp_path / "suite.jsonl").rename(tmp_path / "all.jsonl")
    high = make("--pairs", tmp_path / "all.jsonl", "--high-minimality")
    assert high == [pair for pair in pairs if pair.minimality == 1] != pairs
    assert not {p.photo for p in make("--scenes=6", "--split=train")} & {p.photo for p in pairs}


def test_gqa(make, write):
    def graph(material, relation):
        cup = {"name": "cup", "x": 9, "y": 9, "w": 30, "h": 30, "attributes": [material, "old"]}
        cup["relations"] = [{"name": relation, "object": "2"}, {"name": "near", "object": "2"}]
        table = {"name": "table", "x": 5, "y": 5, "w": 90, "h": 90, "relations": []}
        return {"width": 100, "height": 100, "objects": {"1": cup, "2": table}}

    graphs = {"7": graph("wooden", "on top of"), "8": graph("metal", "under")}
    pairs = make("--gqa", write("graphs.json", graphs, "7.jpg", "8.jpg"))
    found = answers(pairs)
    assert found["7.jpg", "Is the cup on the table?"] == "yes"
    assert found["8.jpg", "Is the cup on the table?"] == "no"
    assert found["7.jpg", "What is the cup made of?"] == "wood"
    assert "quantifier" not in {pair.factor for pair in pairs}
    assert pairs[0].sides[0].categories is None


def test_crefcoco_pairs_of_one_split(make, write, instances):
    def row(image, query, neg, att_id):
        fields = {"query": query, "neg": neg, "att_id": att_id, "cf_id": 0}
        return {"image": image, "bbox": [5, 9, 30, 40], **fields}

    train = [row("1.png", "left bus", "right bus", 4), row("1.png", "left bus", "left cow", 1)]
    path = write("pairs.json", {"train": train, "val": [row("2.png", "blue bus", "red bus", 2)]})
    pairs = make("--annotations", path, "--split=train", "--instances", instances)
    assert {photo for photo, _ in answers(pairs)} == {"1.png"}
    (pair,) = (pair for pair in pairs if pair.source == "crefcoco")
    assert pair.factor == "relation"
    assert {(s.phrase, s.box, s.answer, s.categories) for s in pair.sides} == {
        ("left bus", (5, 9, 35, 49), "yes", ("bus",)),
        ("right bus", None, "no", ("bus",)),
    }


def test_a_table_pairs_a_true_row_with_a_false_edit_that_follows_it(make, write, instances):
    box = [5, 9, 35, 49]
    rows = [
        *[("1.png", "the red bus", box), ("1.png", "the green bus", None)],
        *[("1.png", "the left bus", box), ("2.png", "the right bus", None)],  # Another photo.
        *[("2.png", "the blue bus", box), ("2.png", "a small cow lying in wet grass", None)],
    ]
    table = [{"image": image, "query": query, "box_xyxy": box} for image, query, box in rows]
    (pair,) = make("--annotations", write("table.jsonl", table), "--split=train")
    assert pair.factor == "attribute"
    assert {(x.phrase, x.answer) for x in pair.sides} == {
        ("the red bus", "yes"),
        ("the green bus", "no"),
    }


def test_valse_and_sugarcrepe(make, write, instances):
    def valse(kind, caption, foil, votes):
        fields = {"caption": caption, "foil": foil, "mturk": {"caption": votes}}
        return {"image_file": "1.png", "linguistic_phenomena": kind, **fields}

    def crepe(caption, negative):
        return {"filename": "1.png", "caption": caption, "negative_caption": negative}

    valses = {
        "a": valse("existence", "There are no cats.", "There are cats.", 2),
        "b": valse("counting", "2 cats.", "3 cats.", 1),
        "c": valse("noun phrases", "A bus.", "A car.", 3),
    }
    crepes = {
        "0": crepe("An old bus.", "A new bus"),
        "1": crepe("One bus", "Two bus"),
        "2": crepe("A red bus in a street", "A blue bus in a wet street"),
        "3": crepe("A bus.", "a bus"),
    }
    pairs = make(
        *("--valse", write("valse.json", valses), "--instances", instances, "--sugarcrepe"),
        *(write("replace_att.json", crepes), write("add_obj.json", crepes)),
    )
    pairs = [pair for pair in pairs if pair.source != "coco"]
    assert [(pair.factor, pair.is_high_minimality) for pair in pairs] == [
        ("negation", False),
        ("attribute", True),
        ("quantifier", True),
        ("attribute", False),
    ]
    assert {(s.prompt, s.answer, s.factor_words, s.region) for s in pairs[1].sides} == {
        ('Does "An old bus" describe the image?', "yes", ("old",), ((5, 9, 35, 49),)),
        ('Does "A new bus" describe the image?', "no", ("new",), ((5, 9, 35, 49),)),
    }


def test_winoground(make, write):
    row = {"id": 0, "image_0": "ex_0_img_0", "image_1": "ex_0_img_1", "tag": "Adjective-Color"}
    row |= {"caption_0": "red cup, blue pot", "caption_1": "blue cup, red pot"}
    pairs = make("--winoground", write("examples.jsonl", [row], "ex_0_img_0.png", "ex_0_img_1.png"))
    assert [(p.factor, p.mode) for p in pairs] == 2 * [
        ("attribute", "prompt"),
        ("attribute", "mined"),
    ]
    assert answers(pairs) == {
        (f"ex_0_img_{i}.png", f'Does "{row[f"caption_{c}"]}" describe the image?'): answer
        for i, c, answer in ((0, 0, "yes"), (0, 1, "no"), (1, 0, "no"), (1, 1, "yes"))
    }


def test_nlvr2(make, write, tmp_path):
    rows = [
        {"identifier": f"train-5-{n}-{s}", "sentence": sentence, "label": label, "directory": 3}
        for s, sentence in enumerate(["The left image has six cups.", "The left image has a cup."])
        for n, label in enumerate(["False", "True"])
    ]
    photos = [f"3/train-5-{n}-img{half}.png" for n in (0, 1) for half in (0, 1)]
    path = write("train.json", rows, *photos)
    Image.new("RGB", (30, 30), "red").save(tmp_path / photos[3])
    (pair,) = make("--nlvr2", path)
    assert (pair.factor, pair.checklist["one_factor"]) == ("quantifier", True)
    image = next(side for side in pair.sides if side.answer == "yes").photo.load()
    assert [image.getpixel((x, 256)) for x in (256, 800)] == [(128, 128, 128), (255, 0, 0)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output=a.jsonl", "Give either sources"),
        ("--scenes=2 --pairs=b.jsonl --output=a.jsonl", "Give either sources"),
        ("--scenes=2", "Give --output"),
        ("--scenes=2 --output=a.json", "ends in .jsonl"),
        ("--nlvr2=a.jsonl --output=./a.jsonl", "would be lost"),
        ("--gqa a.json a.json --output=a.jsonl", "given twice"),
        ("--gqa=a.json --split=val --output=a.jsonl", "--split applies"),
        ("--valse=a.json --detector --output=a.jsonl", "--detector apply"),
        ("--sugarcrepe=a.json --output=a.jsonl", "replace_att"),
        ("--instances=a.json --output=a.jsonl", "Can't read a.json"),
    ],
)
def test_mistakes_get_a_message_and_write_nothing(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["pairs", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_thousand_pairs_on_206_coco_photos(make, shared_data):
    folder = shared_data / "minimal-pairs"
    pairs = make("--instances", folder / "instances.json", images=folder / "images")
    factors = collections.Counter(pair.factor for pair in pairs)
    assert len(pairs) >= 1000 and min(factors[factor] for factor in FACTORS) >= 150


def test_real_records_of_the_sources_without_photos(make, write, shared_data):
    folder = shared_data / "minimal-pairs" / "format-only"
    graphs = json.loads((folder / "gqa-scene-graphs.json").read_text())
    for key, graph in graphs.items():
        write("unused", {}, f"{key}.jpg", size=(graph["width"], graph["height"]))
    lines = (folder / "nlvr2-dev.jsonl").read_text().splitlines()
    stems = {json.loads(line)["identifier"][:-2] for line in lines}
    valses = sorted(folder.glob("valse-*"))
    names = [row["image_file"] for path in valses for row in json.loads(path.read_text()).values()]
    write("unused", {}, *names, *(f"{s}-img{n}.png" for s in stems for n in (0, 1)), size=(4, 4))
    flags = "--gqa", folder / "gqa-scene-graphs.json", "--nlvr2", folder / "nlvr2-dev.jsonl"
    found = {(pair.source, pair.factor) for pair in make(*flags, "--valse", *valses)}
    assert {("gqa", "relation"), ("nlvr2", "quantifier"), ("valse", "negation")} <= found
