import csv
import html.parser
import json
import shutil

import fsspec
import numpy as np
import pytest
from etils.epath import backend, gpath
from PIL import Image
from scipy import stats
from sklearn.metrics import roc_auc_score

from crec_jax.evaluation.run import answer_split
from crec_jax.main import main
from crec_jax.predict import Predictor
from crec_jax.predict.forward import Runner
from crec_jax.predict.loading import TrainedModel
from input_pipeline.sources import read_annotations
from input_pipeline.sources.scene_queries import scene_records
from input_pipeline.sources.scenes import make_scene
from tests import processes

HOSTILE = "<script>alert(1)<b onload=x>"


def evaluate(workdir, output, *flags):
    assert main(["evaluate", f"--workdir={workdir}", f"--output={output}", *flags]) == 0
    return read(output)


def read(output):
    lines = (output / "predictions.jsonl").read_text().splitlines()
    return json.loads((output / "results.json").read_text()), list(map(json.loads, lines))


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["image", "query", "x1", "y1", "x2", "y2", "split"], *rows])
    return path


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def own_data(tmp_path_factory):
    """34 rows on nine photos of nine sizes, with a word that the model can do without."""
    folder, rows = tmp_path_factory.mktemp("own"), []
    records = scene_records("own", 9, 2, seed=5)[:34]
    numbers = {photo: n for n, photo in enumerate(dict.fromkeys(row.photo for row in records))}
    for photo, n in numbers.items():
        photo.load().resize((128 * (1 + n % 3), 128 * (1 + n // 3))).save(folder / f"{n}.png")
    for row in records:
        n = numbers[row.photo]
        box = np.multiply(row.box, [1 + n % 3, 1 + n // 3] * 2) if row.box else [""] * 4
        words = ["this", *(word for word in row.query if word != "above")]
        rows.append([f"{n}.png", " ".join(words[:8]), *box, "test"])
    return write_csv(folder / "rows.csv", rows)


@pytest.fixture(scope="module")
def own_result(tiny_workdir, own_data):
    return evaluate(tiny_workdir, own_data.parent / "out", f"--annotations={own_data}")


def test_a_run_ends_with_results_and_samples(tiny_workdir):
    scores = json.loads((tiny_workdir / "results.json").read_text())["val"]
    assert scores["count"] == 20
    assert {"acc_box", "acc_cls", "acc_cf"} <= scores.keys()
    with Image.open(tiny_workdir / "samples.png") as picture:
        assert (30, 30, 36) in {color for _, color in picture.getcolors(1 << 24)}


def test_a_moved_workdir_scores_as_it_did_after_training(
    tiny_workdir, tmp_path, monkeypatch, capsys
):
    shutil.copytree(tiny_workdir, tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    results, rows = evaluate("./moved", tmp_path / "out")
    scores, trained = results["val"], json.loads((tiny_workdir / "results.json").read_text())["val"]
    assert trained.pop("warnings") == []
    assert {name: scores[name] for name in trained} == trained
    assert (list(results), len(rows), rows) == (["val"], 20, read(tiny_workdir)[1])
    assert any('"Shuffled photos" has an Acc-Cls' in warning for warning in scores["warnings"])
    assert list(scores["baselines"]) == [
        *("random", "confidence_0.01", "confidence_0.1", "confidence_0.5"),
        *("text_only", "shuffled_photos"),
    ]
    table, page = capsys.readouterr().out, Page(tmp_path / "out" / "report.html")
    for text in (table, page.text):
        assert f"{scores['auroc']:.3f} (" in text
        assert all(x in text for x in ("Edited word given", "Head noun", "Shuffled photos"))
    links = [value for name, value in page.attributes if name in ("src", "href")]
    assert all(link.startswith(("data:image/", "#")) for link in links)
    assert sum(link.startswith("data:image/png") for link in links) == 3
    assert sum(link.startswith("data:image/jpeg") for link in links) >= 4


def test_the_figures_follow_from_the_predictions(own_result):
    results, rows = own_result
    is_true = np.array([not row["is_counterfactual"] for row in rows])
    is_found = np.array([row["found"] for row in rows])
    scores = results["test"]
    assert scores["count"] == len(rows) == 34
    assert scores["acc_cls"] == pytest.approx(100 * np.mean(is_true == is_found))
    assert scores["auroc"] == pytest.approx(
        roc_auc_score(is_true, [x["probability"] for x in rows])
    )
    assert scores["pair_accuracy"] is scores["edited_word_given"] is None
    assert "words are unknown" in scores["warnings"][0]


def test_evaluate_and_predict_agree(tiny_workdir, own_result):
    predictor = Predictor.load(tiny_workdir)
    for row in own_result[1]:
        (result,) = predictor.predict(row["photo"], row["query"])
        assert result.probability == pytest.approx(row["probability"], abs=1e-4)
        assert result.best_box == pytest.approx(row["best_box"], abs=0.05)
        assert result.mismatch == row["mismatch"]


def test_what_predict_refuses_is_scored_by_its_known_words(tiny_workdir, own_data, tmp_path):
    photo, query = own_data.with_name("0.png"), "fluffy red circle"
    table = write_csv(tmp_path / "rows.csv", [[photo, query, 1, 1, 9, 9, "test"]])
    (row,) = evaluate(tiny_workdir, tmp_path / "out", f"--annotations={table}")[1]
    assert (row["unchecked"], row["status"] != "not_understood") == (["fluffy"], True)
    assert Predictor.load(tiny_workdir).predict(photo, query)[0].status == "not_understood"


def test_34_rows_count_once_on_two_hosts_of_two_devices(
    tiny_workdir, own_data, own_result, tmp_path
):
    words = [
        *("evaluate", f"--workdir={tiny_workdir}", f"--annotations={own_data}"),
        *(f"--output={tmp_path}", "--config.data.workers=2", "--config.eval.queries_per_device=4"),
    ]
    first, other = processes.run(words, tmp_path, hosts=2, devices=2)
    assert first.status == 0, first.stderr
    assert (other.status, other.entries("change")) == (0, []), other.stderr
    assert "Acc-Box" in first.stdout
    assert "Acc-Box" not in other.stdout
    results, rows = read(tmp_path)
    assert results["test"]["count"] == 34
    assert [row["probability"] for row in rows] == pytest.approx(
        [row["probability"] for row in own_result[1]], abs=1e-4
    )


def test_predicts_own_output_scores_as_its_model_does(tiny_workdir, own_data, own_result, tmp_path):
    answers, data = tmp_path / "answers.jsonl", f"--annotations={own_data}"
    assert main(["predict", f"--workdir={tiny_workdir}", data, f"--output={answers}"]) == 0
    for file in (answers, own_data.parent / "out" / "predictions.jsonl"):
        assert main(["evaluate", f"--predictions={file}", data, f"--output={tmp_path}"]) == 0
        scores, expected = read(tmp_path)[0]["test"], own_result[0]["test"]
        for name in ("acc_box", "acc_cls", "acc_cf", "auroc", "precision_at_f1", "sure_share"):
            assert scores[name] == pytest.approx(expected[name]), name


def test_a_workdir_and_its_evaluation_compare_as_equal(tiny_workdir, tmp_path, capsys):
    evaluate(tiny_workdir, tmp_path / "out")
    shutil.copytree(tiny_workdir, other := tmp_path / "other")
    stored = json.loads((other / "config.json").read_text())
    stored["config"]["seed"] += 1
    (other / "config.json").write_text(json.dumps(stored))
    capsys.readouterr()
    assert main(["compare", str(other), str(tmp_path / "out"), "--format=csv"]) == 0
    lines = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [line["kind"] for line in lines] == ["run", "run", "mean", "difference"]
    photos = json.loads((tmp_path / "out/results.json").read_text())["val"]["photos"]
    unseen = stats.binomtest(0, photos).proportion_ci(method="wilson").high
    found = [float(lines[3][f"auroc{end}"]) for end in ("", "_low", "_high")]
    assert found == pytest.approx([0, -unseen, unseen], abs=1e-3)


def test_a_stopped_run_is_not_averaged_with_a_finished_one(tiny_workdir, tmp_path, capsys):
    stopped = processes.rewound(tiny_workdir, tmp_path / "stopped", 6)
    stored = json.loads((stopped / "config.json").read_text())
    stored["config"]["seed"] += 1
    (stopped / "config.json").write_text(json.dumps(stored))
    results, _ = evaluate(stopped, tmp_path / "out")
    assert any(x.startswith("Training is unfinished") for x in results["val"]["warnings"])
    # A run that finished, was extended and then stopped has its earlier results.
    shutil.copy(tiny_workdir / "results.json", stopped)
    for folder in (tmp_path / "out", stopped):
        capsys.readouterr()
        assert main(["compare", str(tiny_workdir), str(folder), "--format=csv"]) == 0
        lines = list(csv.DictReader(capsys.readouterr().out.splitlines()))
        assert [line["kind"] for line in lines] == ["run", "run", "difference"]
        assert lines[1]["remark"] == f"unfinished, 6 of {sum(stored['stage_steps'])} steps"


def test_a_model_is_scored_on_a_file_without_a_split(tiny_workdir, own_data, tmp_path):
    (other := tmp_path / "outdoor.csv").write_text(
        f"image,query,x1,y1,x2,y2\n{own_data.parent / '0.png'},green circle,1,1,9,9\n"
    )
    flags = [f"--annotations={file}" for file in (own_data, other)]
    results, _ = evaluate(tiny_workdir, tmp_path / "out", *flags)
    assert {name: x["count"] for name, x in results.items()} == {"test": 34, "no_split": 1}


def test_shuffling_gives_every_row_another_photo(tiny_workdir, own_data):
    model, records = TrainedModel.load(tiny_workdir), read_annotations([own_data])
    moved = answer_split(
        model, Runner.for_evaluation(model.family), records, shuffle=True
    ).shuffled.records
    for row, other in zip(records, moved, strict=True):
        assert (other.query, other.is_counterfactual) == (row.query, row.is_counterfactual)
        assert other.photo != row.photo
        if row.box:
            place = np.divide(row.box, row.photo.size() * 2)
            assert np.divide(other.box, other.photo.size() * 2) == pytest.approx(place)


def test_training_photos_are_counted_and_flagged(tiny_workdir, tmp_path, caplog):
    results, _ = evaluate(tiny_workdir, tmp_path, "--split=Train")
    warning = results["train"]["warnings"][0]
    assert warning.startswith("24 of the 24 photos were used in training")
    assert warning in caplog.text
    assert warning in Page(tmp_path / "report.html").text


def test_one_sided_splits_blank_photos_and_hostile_text(tiny_workdir, tmp_path):
    name = f'"{HOSTILE}.png'
    make_scene("x").load().save(tmp_path / name)
    Image.new("RGB", (50, 40), "red").save(tmp_path / "blank.png")
    rows = [
        [name, f"=SUM(red) {HOSTILE} " + "circle " * 40, 1, 1, 9, 9, HOSTILE],
        ["blank.png", "red square", "", "", "", "", "none"],
        [name, "red square", 1, 1, 9, 9, "train"],
    ]
    data = write_csv(tmp_path / "rows.csv", rows)
    results, (_, blank) = evaluate(tiny_workdir, tmp_path, f"--annotations={data}")
    assert list(results) == [HOSTILE, "none"]
    assert results[HOSTILE]["auroc"] is results["none"]["acc_box"] is None
    assert "1 of the queries were cut to the 8 words" in results[HOSTILE]["warnings"][0]
    assert (blank["found"], blank["probability"], results["none"]["acc_cf"]) == (False, 0, 100)
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert "onload" not in dict(page.attributes)
    assert name in page.text
    assert ("alt", name) in page.attributes


def test_a_bucket_gets_the_files(tiny_workdir, tmp_path, monkeypatch):
    bucket = fsspec.filesystem("memory")
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", {"gcs": bucket}.__getitem__)
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)  # It would use a real bucket.
    monkeypatch.chdir(tmp_path)
    assert main(["evaluate", f"--workdir={tiny_workdir}", "--output=gs://bucket/out"]) == 0
    assert json.loads(bucket.cat("gs://bucket/out/results.json"))["val"]["count"] == 20
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--split=testA"], "No split testA without --annotations"),
        (["--annotations=rows.csv", "--split=val"], "no split val, only: missing, cut, outside"),
        (["--annotations=rows.csv", "--split=missing"], "gone.png"),
        (["--annotations=rows.csv", "--split=cut"], "cut.jpg"),
        (["--annotations=rows.csv", "--split=outside"], "outside its 128 x 128 photo"),
        (["--annotations=nothing.json"], "nothing.json"),
        (["--output=rows.csv"], "is a file; expected a folder"),
        (["--predictions=rows.csv", "--annotations=rows.csv"], "takes no --workdir"),
        (["--workdir=."], "is not a workdir"),
        (["--workdir="], "--workdir is empty"),
        (["--config.model.width=16"], "config.model.width is fixed by the workdir"),
        (["--config.scenes.val=0"], "no rows to evaluate"),
    ],
)
def test_a_mistake_is_a_message(tiny_workdir, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    make_scene("x").load().save("whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:-500])
    rows = [
        ["gone.png", "cat", 1, 1, 9, 9, "missing"],
        ["cut.jpg", "cat", 1, 1, 9, 9, "cut"],
        ["whole.jpg", "cat", 1, 1, 9, 900, "outside"],
    ]
    write_csv(tmp_path / "rows.csv", rows)
    assert main(["evaluate", f"--workdir={tiny_workdir}", "--output=out", *flags]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))
