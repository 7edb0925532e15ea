"""Every release must open the workdirs of every earlier one."""

import json
import pathlib
import shutil

import pytest

from crec_jax.config import flat_config, load_config
from crec_jax.errors import InputError
from crec_jax.predict import Predictor
from crec_jax.predict.loading import TrainedModel
from crec_jax.training import box_task
from crec_jax.training.loop import train_and_evaluate
from crec_jax.training.plan import plan_run
from crec_jax.workdir import migrate
from crec_jax.workdir.run import FORMAT_VERSION, SHIPPED, Workdir
from input_pipeline.leakage import find_overlap
from input_pipeline.sources import read_annotations
from tests import processes, tiny

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=[1, 2])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(request.param, tmp_path))
    written = json.loads(pathlib.Path("workdir/config.json").read_text())
    assert written["format_version"] == request.param
    return pathlib.Path("workdir").absolute()


def copy_of(version, tmp_path):
    """Format 2 was trained on the data in format 1's folder."""
    for name in {"format_1", f"format_{version}"}:
        shutil.copytree(FIXTURES / name, tmp_path / name)
    return tmp_path / f"format_{version}"


def test_it_predicts_what_it_did(stored):
    predictor = Predictor.load(stored)
    lines = pathlib.Path("predictions.jsonl").read_text().splitlines()
    assert lines
    for expected in map(json.loads, lines):
        (result,) = predictor.predict(expected["image"], [expected["query"]])
        assert result.probability == pytest.approx(expected["probability"], abs=1e-5)
        assert result.best_box == pytest.approx(expected["best_box"], abs=0.1)
        assert result.mismatch == expected["mismatch"]


def test_it_trains_on(stored):
    config, before = Workdir(stored).read_run().config, processes.metrics(stored)
    config.train.num_steps += 1
    assert train_and_evaluate(config, stored)["val"]["count"] == 20
    *earlier, last = processes.metrics(stored)
    assert (earlier, last["step"]) == (before, before[-1]["step"] + 1)
    assert 0 < last["loss"] < 2 * before[-1]["loss"]
    assert json.loads((stored / "config.json").read_text())["format_version"] == FORMAT_VERSION
    assert all(key.startswith("sha256:") for key in Workdir(stored).read_training_photos())


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_a_format_1_run_that_was_stopped_goes_on_to_the_same_losses(name, tmp_path, monkeypatch):
    """`metrics.jsonl` has all eight steps as that release took them, and the checkpoint is at 3."""
    workdir = shutil.copytree(FIXTURES / "format_1" / f"stopped_{name}", tmp_path / name)
    expected, config = processes.metrics(workdir), Workdir(workdir).read_run().config
    monkeypatch.setattr(box_task, "evaluate", lambda *args, **kwargs: {})
    train_and_evaluate(config, workdir)
    rows = processes.metrics(workdir)
    assert rows == [pytest.approx(row, rel=2e-4) for row in expected]

    shutil.rmtree(workdir / "checkpoints/8")  # Now from a checkpoint of today's format.
    train_and_evaluate(config, workdir)
    assert processes.metrics(workdir) == rows


def test_a_format_2_run_that_was_stopped_goes_on_with_its_rows(tmp_path, monkeypatch, caplog):
    """It trained on a copy of a validation photo, which a new run would drop."""
    monkeypatch.chdir(copy_of(2, tmp_path))
    workdir, finished = pathlib.Path("stopped"), pathlib.Path("workdir")
    results = train_and_evaluate(Workdir(workdir).read_run().config, workdir)["val"]
    assert "began with training photos that are copies" in caplog.text
    # After eight steps, every probability is within 1e-4 of the threshold, and the processor's
    # rounding decides Acc-Cls and Acc-Cf. The losses and the boxes don't depend on it.
    by_rounding = dict.fromkeys(("holdout_acc_cls", "holdout_acc_cf"), 0)
    assert [row | by_rounding for row in processes.metrics(workdir)] == [
        pytest.approx(row | by_rounding, rel=2e-4) for row in processes.metrics(finished)
    ]
    expected = json.loads((finished / "results.json").read_text())["val"]
    for name in ("count", "acc_box"):
        assert results[name] == expected[name]
    val = [row.photo for row in read_annotations(["../format_1/pairs.json"]) if row.split == "val"]
    overlap = find_overlap(val, Workdir(workdir).read_training_photos())
    assert [photo.written for photo in overlap.trained_on] == ["photos/25.png"]


def test_it_resumes_from_a_config_file_of_version_0_1(stored):
    """Today's defaults fill that file in with other values than the run began with."""
    run = Workdir(stored).read_run()
    values = run.config.to_dict()
    del values["model"]["word_evidence"], values["scenes"]["anchor_share"]
    pathlib.Path("mine.py").write_text(
        f"from ml_collections import ConfigDict\ndef get_config():\n    return ConfigDict({values})"
    )
    assert load_config("mine.py").model.word_evidence
    plan = plan_run(load_config("mine.py"), Workdir(stored))
    assert flat_config(plan.run.config) == flat_config(run.config)


@pytest.mark.parametrize("folder", [FIXTURES / "format_1/photos_head", SHIPPED])
def test_the_photos_preset_can_start_from_the_model_of_each_release(folder, monkeypatch):
    """The encoders don't run, so this needs no download."""
    monkeypatch.chdir(FIXTURES / "format_1")
    overrides = [f"init_from={folder}", "data.annotations=pairs.json"]
    plan = plan_run(load_config("configs/crec.py:photos", overrides), Workdir("absent"))
    parent = TrainedModel.load(folder)
    assert parent.can_reject
    assert plan.run.can_reject(1)
    assert plan.run.config.photos.to_dict() == parent.config.photos.to_dict()
    assert plan.inherited.keys() == parent.weights.keys()
    assert bool(plan.run.config.optimizer.rate_multipliers) == (folder == SHIPPED)


def test_todays_photos_preset_gives_a_run_of_version_0_1_its_own_values():
    stored = Workdir(FIXTURES / "format_1/photos_head").read_run().config
    own_choices = ["train.checkpoint_every=5000", "data.test_share=0"]
    today = load_config("configs/crec.py:photos", own_choices)
    assert flat_config(migrate.keep_photos_preset(today, stored)) == flat_config(stored)
    stored.optimizer.name = "muon"  # A choice of the user's then, and the default now.
    today.update_from_flattened_dict({"photos.siglip": "my/folder", "data.max_words": 9})
    kept = migrate.keep_photos_preset(today, stored)
    assert (kept.optimizer.name, kept.photos.siglip, kept.data.max_words) == (
        "muon",
        "my/folder",
        9,
    )


@pytest.mark.parametrize(
    ("stage_steps", "changes", "calibration", "expected"),
    [
        ((4, 4), [], {}, True),
        ((8, 0), [], {}, False),
        ((4, 4), ["train.counterfactuals=False"], {}, False),
        ((8, 0), ["init_from=shipped"], {}, True),
        ((8, 0), ["init_from=runs/pairs"], {"scale": 0.7, "shift": 0.1}, True),
        ((8, 0), ["init_from=runs/true_rows"], {"scale": 1.0, "shift": 0.0}, False),
    ],
)
def test_whether_an_earlier_model_can_reject(tmp_path, stage_steps, changes, calibration, expected):
    written = json.loads((FIXTURES / "format_2/workdir/config.json").read_text())
    written |= {"stage_steps": stage_steps, "calibration": calibration}
    written["config"] = tiny.config(*changes).to_dict()
    (tmp_path / "config.json").write_text(json.dumps(written))
    assert Workdir(tmp_path).read_run().can_reject(8) == expected


def test_without_best_the_newest_checkpoint_serves(stored, caplog):
    best = TrainedModel.load(stored)
    shutil.rmtree(stored / f"best/{best.step}/arrays")
    last = TrainedModel.load(stored)
    assert "damaged checkpoint" in caplog.text
    assert last.calibration == best.calibration
    assert all((last.weights[name] == x).all() for name, x in best.weights.items())
    shutil.rmtree(stored / "checkpoints")
    with pytest.raises(InputError, match="no checkpoint"):
        TrainedModel.load(stored)


@pytest.mark.parametrize("text", [None, "", "{}", "[1]", '{"width": 4, "words": ["red"]}'])
def test_a_lost_vocabulary_is_a_message(stored, text):
    (stored / "vocabulary.json").unlink()
    if text is not None:
        (stored / "vocabulary.json").write_text(text)
    with pytest.raises(InputError, match="missing or damaged"):
        TrainedModel.load(stored)
