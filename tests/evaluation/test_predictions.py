"""Another model's answers, with figures worked out by hand."""

import json
import random
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from crec_jax.errors import InputError
from crec_jax.evaluation.compare import read_evaluation
from crec_jax.evaluation.predictions import evaluate_predictions
from crec_jax.main import main
from input_pipeline.sources import read_annotations

BOX, FAR = [10, 10, 30, 30], [50, 50, 70, 70]
TRUTH = [
    ("a.png", "red cat", [BOX]),
    ("a.png", "blue cat", []),
    ("b.png", "two cups", [BOX, FAR]),
    ("b.png", "dog", []),
    ("sub/a.png", "red cat", [FAR]),
]
ANSWERS = [
    {"image": "a.png", "query": "Red cat!", "boxes_xyxy": [BOX], "probability": 0.9},
    {"image": "a.png", "query": "blue cat", "boxes_xyxy": [], "probability": 0.2},
    {"image": "b.png", "query": "two cups", "boxes_xyxy": [FAR], "probability": 0.6},
    {"image": "b.png", "query": "dog", "boxes_xyxy": [BOX], "probability": 0.7},
    {"image": "sub/a.png", "query": "red cat", "boxes_xyxy": [BOX], "probability": 0.8},
]
EXPECTED = {"acc_box": 200 / 3, "acc_cls": 80, "acc_cf": 60, "auroc": 5 / 6, "precision_at_f1": 40}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def truth(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, _, _ in TRUTH:
        Image.new("RGB", (100, 100), "grey").save(tmp_path / name)
    rows = [{"image": i, "query": q, "boxes_xyxy": b, "split": "val"} for i, q, b in TRUTH]
    return write(tmp_path / "truth.jsonl", rows)


def figures(answers, truth):
    scores = evaluate_predictions(answers, truth)["val"]
    return {name: scores[name] for name in EXPECTED}


@pytest.mark.parametrize("prefix", ["", "./", "/elsewhere/photos/", "C:\\photos\\"])
def test_rows_match_in_any_order_and_wherever_the_photos_lay(truth, prefix):
    rows = [row | {"image": prefix + row["image"]} for row in ANSWERS]
    random.Random(prefix).shuffle(rows)
    assert figures(write(truth.with_name("a.jsonl"), rows), truth) == pytest.approx(EXPECTED)


def test_a_namesake_in_another_folder_is_another_photo(truth):
    rows = [ANSWERS[2] | {"image": "train/b.png", "boxes_xyxy": []}, *ANSWERS]
    assert figures(rows, truth) == pytest.approx(EXPECTED)


def test_rows_may_hold_arrays_and_paths(truth):
    rows = [
        x | {"image": truth.parent / x["image"], "boxes_xyxy": np.float32(x["boxes_xyxy"])}
        for x in ANSWERS
    ]
    assert figures(iter(rows), truth) == pytest.approx(EXPECTED)


def test_a_spreadsheet_with_decimal_commas(truth):
    (table := truth.with_name("a.csv")).write_text(
        "\ufeffMy model\r\nImage;Query;X1;Y1;X2;Y2;Probability\r\n"
        "a.png;red cat;10,5;10;30;30;90%\r\na.png;blue cat;;;;;\r\n"
        "b.png;two cups;50;50;70;70;0,6\r\nb.png;dog;10;10;30;30;0,7\r\n"
        "sub\\a.png;red cat;10;10;30;30;1,000\r\n"
    )
    assert figures(table, truth) == pytest.approx(EXPECTED)


def test_missing_rows_are_wrong_and_reported(truth, tmp_path, caplog):
    rows = [{"image": "a.png", "error": "cut"}, *ANSWERS[2:], ANSWERS[0] | {"query": "owl"}]
    scores = evaluate_predictions(rows, truth, output=tmp_path / "out")["val"]
    assert (scores["count"], scores["missing"], scores["acc_cls"]) == (5, 2, 40)
    assert (scores["no_target_accuracy"], scores["precision_at_f1"]) == (0, 0)
    assert scores["auroc"] == pytest.approx(1 / 6)
    assert "2 of the 5 rows have no answer" in scores["warnings"][0]
    assert "left out 1 rows that the annotations don't ask: 'owl' on 'a.png'" in caplog.text
    assert "have no answer" in (tmp_path / "out/report.html").read_text()
    assert evaluate_predictions(tmp_path / "out/predictions.jsonl", truth)["val"] == scores


def test_without_probabilities_or_photos(truth, tmp_path):
    rows = [
        {key: row[key] for key in ("image", "query", "boxes_xyxy") if row[key]} for row in ANSWERS
    ]
    scores = evaluate_predictions(rows, truth, tmp_path / "gone", output=tmp_path / "out")["val"]
    assert {name: scores[name] for name in EXPECTED} == pytest.approx(EXPECTED | {"auroc": None})
    assert scores["by_size"] == {}
    assert "3 of the 3 photos can't be opened" in scores["warnings"][0]
    assert "NaN" not in (tmp_path / "out/predictions.jsonl").read_text()


def test_a_found_row_without_a_probability_is_not_taken_for_a_certain_one(truth):
    rows = [ANSWERS[0] | {"probability": float("nan")}, *ANSWERS[1:]]
    scores = evaluate_predictions(rows, truth)["val"]
    assert (scores["auroc"], scores["acc_cls"]) == (None, 80)
    assert scores["warnings"][0].startswith("1 found rows have no probability")


def test_a_box_that_is_not_found_still_counts_for_acc_box(truth):
    scores = figures([row | {"found": "FALSE"} for row in ANSWERS], truth)
    assert (scores["acc_box"], scores["acc_cls"]) == pytest.approx((200 / 3, 40))


@pytest.mark.parametrize("nothing", [[0, 0, 0, 0], [-1, -1, -1, -1]])
def test_a_placeholder_box_means_that_nothing_fits(truth, nothing):
    rows = [row | {"boxes_xyxy": row["boxes_xyxy"] or [nothing]} for row in ANSWERS]
    assert figures(rows, truth) == pytest.approx(EXPECTED)


def test_queries_that_are_not_understood(truth, tmp_path):
    statuses = ["not_understood", "Not understood", "found", "not_found", "found"]
    rows = [
        row | {"status": status, "corrections": {"dgo": "dog"}, "can_reject": False}
        for row, status in zip(ANSWERS, statuses, strict=True)
    ]
    scores = evaluate_predictions(rows, truth, output=tmp_path / "out")["val"]
    assert (scores["not_understood_share"], scores["acc_cls"]) == (40, 80)
    assert "never trained on a false query" in scores["warnings"][0]
    assert "Not understood." in (tmp_path / "out/report.html").read_text()
    assert evaluate_predictions(tmp_path / "out/predictions.jsonl", truth)["val"] == scores
    assert figures([row | {"status": 200} for row in ANSWERS], truth) == pytest.approx(EXPECTED)


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_tables_wrong_word_is_scored_and_a_guess_is_not_struck_out(truth, tmp_path, is_trained):
    row = {"image": "a.png", "query": "blue cat", "box_xyxy": None, "split": "val"}
    answer = row | {"mismatch": "Blue", "mismatch_is_trained": is_trained}
    write(truth, [row | {"wrong_word": "blue"}])
    assert evaluate_predictions([answer], truth, output=tmp_path)["val"]["word_accuracy"] == 100
    assert ("<del>blue</del>" in (tmp_path / "report.html").read_text()) == is_trained
    stored = read_evaluation(str(tmp_path), "it")["val"]
    assert stored.resampled["word_accuracy"][0][0] == 100


def test_queries_that_differ_in_a_comma_get_their_own_answers(tmp_path):
    rows = [
        {"image": "a.png", "query": query, "box_xyxy": box}
        for query, box in (("man, hat", BOX), ("man hat", FAR))
    ]
    truth = write(tmp_path / "rows.jsonl", rows)
    assert evaluate_predictions(rows[::-1], truth)["train"]["acc_box"] == 100


def test_faulty_boxes_are_wrong_answers_with_a_warning(truth, tmp_path):
    given = [[30, 30, 10, 10], [0, 0, 0, 0], [500, 500, 700, 700], BOX, FAR]
    rows = [row | {"boxes_xyxy": [box]} for row, box in zip(ANSWERS, given, strict=True)]
    scores = evaluate_predictions(rows, truth, output=tmp_path / "out")["val"]
    assert scores["acc_box"] == pytest.approx(100 / 3)
    assert "2 of the 4 boxes given have no area, or lie well outside" in scores["warnings"][0]


def test_pairs_by_coco_id_with_the_blamed_word(shared_data):
    path = shared_data / "refcoco-photos/checked_pairs.json"
    rows = [
        {
            "image": row.photo.key if n % 2 else f"val/COCO_train2014_{row.photo.key:012d}.jpg",
            "query": " ".join(row.query),
            "box_xyxy": row.box,
            "mismatch": row.query[row.attribute_index].upper(),
        }
        for n, row in enumerate(read_annotations([path]))
    ]
    scores = evaluate_predictions(rows, path)["val"]
    assert [scores[name] for name in ("acc_cf", "pair_accuracy", "word_accuracy")] == [100] * 3


def test_a_file_without_a_split_is_scored_beside_the_others(tmp_path, caplog):
    caplog.set_level("INFO")
    rows = [{"image": f"{n}.png", "query": "cat", "box_xyxy": BOX} for n in range(6)]
    parts = {"indoor_val": rows[:1], "outdoor": rows[1:4], "train": rows[4:]}
    files = [write(tmp_path / f"{name}.jsonl", part) for name, part in parts.items()]

    def counts(files, **options):
        return {k: x["count"] for k, x in evaluate_predictions(rows, files, **options).items()}

    assert counts(files) == {"val": 1, "no_split": 3}
    assert re.search(r"Left out the 2 rows of the split train, from .*train\.jsonl", caplog.text)
    assert counts(files, splits="no_split") == {"no_split": 3}
    assert counts(files, splits="train") == counts(files[1:]) == {"train": 5}


def test_a_question_that_is_asked_twice(tmp_path):
    rows = [{"image": "a.png", "query": "cat", "box_xyxy": box} for box in (BOX, FAR)]
    truth = write(tmp_path / "rows.jsonl", rows)
    for answers, right in ((rows, 100), (rows[:1], 50), (rows[:1] * 3, 50)):
        assert evaluate_predictions(answers, truth)["train"]["acc_box"] == right


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no answers"),
        ([ANSWERS[0] | {"probability": 85}], r"row \[0\]: probability is 85; expected a number"),
        ([ANSWERS[0] | {"found": True, "status": "not_understood"}], "agrees with found"),
        ([ANSWERS[0] | {"status": "found"}, ANSWERS[1] | {"status": "?"}], "or not_understood"),
        ([ANSWERS[0] | {"found": "maybe"}], "expected true or false"),
        ([ANSWERS[0] | {"boxes_xyxy": [[0.1, 0.1, 0.3, 0.3]]}], "fractions of the photo"),
        ([ANSWERS[0] | {"boxes_xyxy": [[1, 1, 9, float("inf")]]}], "expected pixels"),
        ([ANSWERS[0] | {"image": "c.png"}], "first is 'red cat' on 'c.png', and theirs is"),
        ([ANSWERS[0], ANSWERS[0] | {"boxes_xyxy": [FAR]}], r"row \[1\].*another answer in.*\[0\]"),
        ([{"image": "a.png", "query": "cat", "bbox": BOX}], "need columns named image, query and"),
    ],
)
def test_a_faulty_table_is_refused(truth, rows, message):
    with pytest.raises(InputError, match=message):
        evaluate_predictions(rows, truth)


def test_a_name_that_fits_two_photos_is_refused(tmp_path):
    rows = [{"image": f"{x}/1.png", "query": "cat", "box_xyxy": BOX} for x in "ab"]
    with pytest.raises(InputError, match=r"'1\.png' could be any of"):
        evaluate_predictions([rows[0] | {"image": "1.png"}], write(tmp_path / "t.jsonl", rows))


@pytest.mark.parametrize(("flag", "message"), [("=", "is empty"), ("=a.csv", "--annotations FILE")])
def test_the_flag_needs_a_file_and_annotations(flag, message, capsys):
    assert main(["evaluate", f"--predictions{flag}"]) == 1
    assert message in capsys.readouterr().err


def test_the_command_starts_no_backend(truth, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "no_such_platform")
    answers = write(truth.with_name("a.jsonl"), ANSWERS)
    words = ["evaluate", f"--predictions={answers}", f"--annotations={truth}"]
    done = subprocess.run([sys.executable, "-m", "crec_jax.main", *words], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"val: 5 rows on 3 photos" in done.stdout
