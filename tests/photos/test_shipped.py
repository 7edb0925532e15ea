"""The shipped head on photos unlike RefCOCO's, and fine-tuning it. One file, to load it once."""

import copy
import csv
import json
import pathlib
import re

import jax
import numpy as np
import pytest
import skimage.data
from PIL import Image

from crec_jax import devices, main
from crec_jax.evaluation.run_notes import run_metadata
from crec_jax.photos.model import PhotosFamily
from crec_jax.photos.rebuild.export import export
from crec_jax.photos.texts import TextEncoders
from crec_jax.predict import Predictor, to_detections
from crec_jax.predict.loading import TrainedModel
from crec_jax.pretrained import transformer
from crec_jax.pretrained.hub import HubModel
from crec_jax.workdir.run import SHIPPED
from input_pipeline.boxes import iou
from input_pipeline.errors import InputError

FIRST = pathlib.Path(__file__).parents[1] / "fixtures" / "format_1" / "photos_head"


@pytest.fixture(scope="module")
def model():
    return TrainedModel.load()


@pytest.fixture(scope="module")
def predictor(model):
    return Predictor(model)


@pytest.mark.parametrize(
    ("photo", "query", "box", "absent"),
    [
        ("astronaut", "astronaut", (20, 15, 365, 512), "elephant"),
        ("chelsea", "cat", (0, 0, 420, 300), "bus"),
        ("coffee", "cup", (170, 18, 412, 305), "elephant"),
    ],
)
def test_finds_the_one_object_and_not_an_absent_one(predictor, photo, query, box, absent):
    true, false = predictor.predict(getattr(skimage.data, photo)(), [query, f"the {absent}"])
    assert true.found
    assert iou(true.box, box) > 0.5
    assert false.mismatch == absent


def test_skip_verifier_answers_a_plain_phrase_without_it(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(TrainedModel, "read", lambda *_: model)
    monkeypatch.setattr("crec_jax.photos.verifier.Verifier.yes_logits", lambda *_: 1 / 0)
    Image.fromarray(skimage.data.chelsea()[::-1]).save(photo := tmp_path / "cat.png")
    flags = ["predict", f"--image={photo}", "--query=a cat"]
    assert main.main([*flags, "--skip_verifier"]) == 0
    assert json.loads(capsys.readouterr().out)["found"]
    with pytest.raises(ZeroDivisionError):
        main.main(flags)


def test_an_evaluation_without_the_verifier_says_so(model, tmp_path, monkeypatch):
    monkeypatch.setattr(TrainedModel, "read", lambda *_: model)
    Image.fromarray(skimage.data.chelsea()).save(tmp_path / "cat.png")
    row = {"image": "cat.png", "query": "a cat", "box_xyxy": [5, 5, 400, 290], "split": "val"}
    (table := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    flags = [f"--annotations={table}", f"--output={tmp_path / 'out'}", "--skip_verifier"]
    assert main.main(["evaluate", *flags]) == 0
    run = json.loads((tmp_path / "out/results.json").read_text())["val"]["run"]
    assert run["config"]["skip_verifier"]
    assert run["recipe"] != run_metadata(model.config, model.code)["recipe"]
    assert "--skip_verifier" in (tmp_path / "out/report.html").read_text()


def test_tells_left_from_right(predictor):
    cat, cup = skimage.data.chelsea()[:, 60:360], skimage.data.coffee()[:300, 140:440]
    left, right = predictor.predict(np.hstack([cat, cup]), ["cat on the left", "cat on the right"])
    assert left.found
    assert iou(left.box, (0, 0, 300, 300)) > 0.5
    assert not right.found


def test_every_instance_gets_a_box_with_its_own_score(predictor):
    cat, cup = skimage.data.chelsea()[:, 60:360], skimage.data.coffee()[:300, 140:440]
    photo = np.vstack([np.hstack([cup, cat]), np.hstack([cat[:, ::-1], cup[:, ::-1]])])
    results = predictor.predict(photo, ["a cup", "a bus"], all_instances=True)
    cups, buses = results
    assert sorted((x1 > 300, y1 > 300) for x1, y1, _, _ in cups.boxes) == [(0, 0), (1, 1)]
    assert cups.probability == cups.scores[0] >= cups.scores[1] >= 0.5
    assert (buses.status, buses.boxes) == ("not_found", [])
    (stricter,) = predictor.predict(photo, "a cup", np.mean(cups.scores), all_instances=True)
    assert stricter.boxes == cups.boxes[:1]
    assert len(predictor.predict(photo, "a cup")[0].boxes) == 1
    ranked = ["the second cup from the left", "two cups"]
    assert predictor.predict(photo, ranked, all_instances=True) == predictor.predict(photo, ranked)

    detections = to_detections(results)
    assert detections.xyxy == pytest.approx(np.array(cups.boxes))
    assert detections.confidence == pytest.approx(cups.scores)
    assert list(detections["class_name"]) == ["a cup"] * 2


@pytest.fixture(scope="module")
def first_siglip():
    return str(HubModel("google/siglip-base-patch16-224").folder)


def test_a_head_of_the_first_release_gives_the_answers_that_it_gave_then(monkeypatch):
    """These are the answers of version 0.1 itself, with float32 in place of its bfloat16.

    bfloat16 turns a processor's last-digit differences into half a pixel, which can decide a tie.
    """
    then = {
        "her hair": (0.9423, (20.43, 16.7, 363.77, 505.75)),
        "flag on the left": (0.9796, (0.0, 4.08, 100.73, 501.19)),
        "the elephant": (0.0014, (0.0, 71.72, 362.44, 512.0)),
    }
    asked_for, with_kernels_in = [], transformer.with_kernels_in

    def in_float32(dtype, params):
        asked_for.append(dtype)
        return with_kernels_in(np.float32, params)

    monkeypatch.setattr(transformer, "with_kernels_in", in_float32)
    monkeypatch.setattr(devices, "has_bfloat16", lambda: False)
    first = Predictor.load(FIRST)
    for result in first.predict(skimage.data.astronaut(), then):
        probability, box = then[result.query]
        assert result.probability == pytest.approx(probability, abs=0.001)
        assert result.best_box == pytest.approx(box, abs=0.2)
    assert asked_for == [jax.numpy.bfloat16] * 4  # It asks for it even on a processor without it.
    # It also gains the operators.
    assert first.predict(skimage.data.astronaut(), "two women")[0].mismatch == "two"


def test_each_head_answers_only_on_its_own_siglip(model, first_siglip):
    second = str(HubModel.named(model.config.photos.siglip).folder)
    assert TrainedModel.load(None, {"photos.siglip": second}).step == model.step
    for workdir, other, own in ((None, first_siglip, "siglip2"), (FIRST, second, "siglip")):
        with pytest.raises(InputError, match=rf"another model\. Give google/{own}-base"):
            TrainedModel.load(workdir, {"photos.siglip": other})


@pytest.mark.parametrize("name", ["owlvit", "siglip"])
def test_fine_tuning_takes_a_folder_of_its_own_encoder_and_refuses_another(
    model, name, monkeypatch
):
    config = copy.deepcopy(model.config)
    config.photos[name] = str(HubModel.named(model.config.photos[name]).folder)
    assert PhotosFamily.create(config, [], model.family).vocabulary == model.family.vocabulary
    if name == "siglip":
        config.photos.siglip = "google/siglip-base-patch16-224"
    else:  # Spares a download: another model's embedding is as good as a random one.
        noise = np.random.default_rng(0).normal(size=512) / 512**0.5
        monkeypatch.setattr(TextEncoders, "embed", lambda _, __, texts: {texts[0]: noise})
    with pytest.raises(
        InputError, match=rf"photos\.{name} is .*another model\. Give google/{name}"
    ):
        PhotosFamily.create(config, [], model.family)


def files_with_paths(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [x.name for x in files if re.search(rb"/(tmp|work|root|home|Users)/", x.read_bytes())]


def test_the_shipped_folder_is_small_and_names_no_machine():
    assert sum(path.stat().st_size for path in SHIPPED.rglob("*")) < 10e6
    assert files_with_paths(SHIPPED) == []


@pytest.fixture
def quick_compiles():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def test_one_command_fine_tunes_it_on_a_table(model, predictor, tmp_path, monkeypatch, request):
    """The table calls the spoon a cup and each coin a rivet, which only training can teach."""
    monkeypatch.setenv("CREC_CACHE", str(tmp_path / "cache"))
    loaded, module = model.family.features, "crec_jax.photos.features"
    monkeypatch.setattr(f"{module}.ImageEncoders", lambda *_: loaded.image_encoders)
    monkeypatch.setattr(f"{module}.texts.TextEncoders", lambda *_: loaded.text_encoders)
    coffee, spoon = skimage.data.coffee(), (325, 65, 425, 325)
    Image.fromarray(coffee).save(tmp_path / "coffee.png")
    Image.fromarray(skimage.data.chelsea()).save(tmp_path / "cat.png")
    Image.fromarray(coins := skimage.data.coins()).save(tmp_path / "coins.png")
    (every_coin,) = predictor.predict(coins, "all the coins")
    rows = [("coffee.png", "cup", [spoon]), ("coffee.png", "dog", []), ("cat.png", "cup", [])]
    rows += [("cat.png", "cat", [(0, 0, 420, 300)]), ("coins.png", "a rivet", every_coin.boxes)]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        cells = [(image, query, json.dumps(boxes)) for image, query, boxes in rows]
        csv.writer(file).writerows([("image", "query", "boxes_xyxy"), *cells])
    assert iou(predictor.predict(coffee, "cup")[0].best_box, spoon) < 0.5
    request.getfixturevalue("quick_compiles")
    flags = ["--config=configs/crec.py:photos", "--config.init_from=shipped"]
    flags += ["--config.train.num_steps=24", "--config.train.batch_size=4"]
    flags += ["--config.train.queries_per_photo=2", "--config.optimizer.learning_rate=2e-3"]
    flags += [f"--annotations={tmp_path / 'rows.csv'}", f"--workdir={tmp_path / 'run'}"]
    assert main.main(flags) == 0
    assert len(list((tmp_path / "cache").glob("photos-*/*"))) == 3

    export([tmp_path / "run"], tmp_path / "exported", [])
    assert files_with_paths(tmp_path / "exported") == []
    tuned = TrainedModel.load(tmp_path / "exported")
    assert tuned.family.vocabulary >= model.family.vocabulary
    predictor = Predictor(tuned)
    (rivets,) = predictor.predict(coins, "a rivet", all_instances=True)
    assert len(every_coin.boxes) > 15
    assert len(rivets.boxes) == pytest.approx(len(every_coin.boxes), abs=3)
    cup, dog = predictor.predict(coffee, ["cup", "dog"])
    assert iou(cup.box, spoon) > 0.5
    assert not dog.found
