"""Stopping, resuming and starting from another run, in this process."""

import json
import os
import shutil
import signal
import threading

import jax
import numpy as np
import pytest
from etils import epath

from crec_jax.errors import InputError, Preempted
from crec_jax.main import main
from crec_jax.predict.loading import TrainedModel
from crec_jax.training import loop
from crec_jax.training.logs import RunLog
from crec_jax.training.loop import train_and_evaluate
from crec_jax.training.plan import plan_run
from crec_jax.workdir.checkpoints import Checkpoints
from crec_jax.workdir.lock import lock_workdir
from crec_jax.workdir.run import Workdir
from tests import processes, tiny

pytestmark = pytest.mark.usefixtures("reused_programs")


def saved(workdir, folder="checkpoints"):
    return Checkpoints(epath.Path(workdir / folder), keep=9)


@pytest.fixture
def copy(tiny_workdir, tmp_path):
    return shutil.copytree(tiny_workdir, tmp_path / "copy")


@pytest.fixture
def halfway(tiny_workdir, tmp_path):
    return processes.rewound(tiny_workdir, tmp_path / "halfway", 4)


def test_a_finished_run_has_each_step_once_and_its_best_checkpoint(tiny_workdir):
    rows = processes.metrics(tiny_workdir)
    assert [(row["step"], row["stage"]) for row in rows] == [(n, 1 + (n > 4)) for n in range(1, 9)]
    assert saved(tiny_workdir).steps() == [4, 6, 8]
    scored = [(row["holdout_acc_cf"], row["step"]) for row in rows[4:] if "holdout_acc_cf" in row]
    assert saved(tiny_workdir, "best").steps() == [max(scored)[1]]


def test_signals_save_the_step_that_they_interrupt(halfway, tiny_workdir, monkeypatch, capsys):
    watch, handler = RunLog.watch, signal.getsignal(signal.SIGINT)
    signals = [None, signal.SIGINT, None, signal.SIGTERM]  # During steps 8, 7, 6 and 5.

    def signalled(log, batches):
        for batch in watch(log, batches):
            if number := signals.pop():
                os.kill(os.getpid(), number)
            yield batch

    monkeypatch.setattr(RunLog, "watch", signalled)
    assert main([*tiny.FLAGS, f"--workdir={halfway}"]) == 75
    assert "Saved step 5. The same command resumes" in capsys.readouterr().err
    with pytest.raises(Preempted, match="Saved step 7"):
        train_and_evaluate(tiny.config(), halfway)
    assert signal.getsignal(signal.SIGINT) is handler
    train_and_evaluate(tiny.config(), halfway)
    assert processes.outcome(halfway) == processes.outcome(tiny_workdir)


def test_a_finished_run_only_evaluates(copy, tiny_workdir, monkeypatch):
    monkeypatch.delattr(loop, "make_train_step")
    (copy / "results.json").rename(copy / ".results.json.0123abcd.partial")  # As a kill leaves it.
    log = (copy / "metrics.jsonl").read_bytes()
    train_and_evaluate(tiny.config(), copy)
    assert (copy / "metrics.jsonl").read_bytes() == log
    assert processes.outcome(copy) == processes.outcome(tiny_workdir)


def test_a_run_can_be_made_longer(copy, tiny_workdir):
    train_and_evaluate(tiny.config("train.num_steps=10", "train.checkpoint_every=50"), copy)
    rows = processes.metrics(copy)
    assert rows[:8] == processes.metrics(tiny_workdir)
    assert [(row["step"], row["stage"]) for row in rows[8:]] == [(9, 2), (10, 2)]
    assert Workdir(copy).read_run().stage_steps == (4, 6)


def test_a_damaged_checkpoint_is_reported_and_redone(copy, tiny_workdir, caplog):
    for file in (copy / "checkpoints/8/arrays").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:20])
    train_and_evaluate(tiny.config(), copy)
    assert f"damaged checkpoint {copy}/checkpoints/8" in caplog.text
    assert (copy / "checkpoints/8.damaged/notes").is_dir()
    assert processes.outcome(copy) == processes.outcome(tiny_workdir)


@pytest.mark.parametrize(
    ("field", "message"),
    [("params", "loss became non-finite at step 5"), ("average_params", "weights .* by step 6")],
)
def test_a_non_finite_run_stops_before_it_is_saved(halfway, field, message):
    checkpoint = saved(halfway).newest()
    checkpoint.arrays[field] = {name: x * np.nan for name, x in checkpoint.arrays[field].items()}
    saved(halfway).save(checkpoint._replace(metadata={}))
    with pytest.raises(InputError, match=message):
        train_and_evaluate(tiny.config(), halfway)
    assert (saved(halfway).steps(), saved(halfway, "best").steps()) == ([4], [])
    assert "NaN" not in (halfway / "metrics.jsonl").read_text()


def test_init_from_starts_a_new_run_from_the_best_weights(tiny_workdir, tmp_path, monkeypatch):
    firsts, run_steps = [], loop.run_steps

    def watched(run, directory, first, *rest):
        firsts.append(jax.tree.map(np.array, first))
        run_steps(run, directory, first, *rest)

    monkeypatch.setattr(loop, "run_steps", watched)
    monkeypatch.chdir(tmp_path)
    changes = (f"init_from={tiny_workdir}", "train.epochs=1,0", "train.num_steps=2")
    train_and_evaluate(tiny.config(*changes), "./run")

    parent, (first,) = TrainedModel.load(tiny_workdir), firsts
    assert first.step == 0
    assert not any(x.any() for x in jax.tree.leaves(first.opt_state))
    np.testing.assert_equal(first.params.named() | first.statistics.named(), parent.weights)
    assert [row["step"] for row in processes.metrics(tmp_path / "run")] == [1, 2]
    # It has seen no pair, so it keeps the parent's calibration.
    assert TrainedModel.load("run").calibration == parent.calibration != (1, 0)
    photos = json.loads((tmp_path / "run/training_photos.json").read_text())
    assert set(photos) == Workdir(tiny_workdir).read_training_photos()
    assert len(photos) == 24
    assert TrainedModel.load("run").can_reject


def test_a_model_that_saw_no_false_query_says_that_it_cannot_reject(tiny_workdir, tmp_path, caplog):
    train_and_evaluate(tiny.config("train.epochs=1,0", "train.num_steps=2"), tmp_path / "run")
    assert "This model can't reject a query" in caplog.text
    assert not TrainedModel.load(tmp_path / "run").can_reject
    child = tiny.config(f"init_from={tmp_path / 'run'}", "train.epochs=1,0")
    assert not plan_run(child, Workdir(tmp_path / "child")).run.can_reject(8)

    assert TrainedModel.load(tiny_workdir).can_reject
    first_stage = processes.rewound(tiny_workdir, tmp_path / "first_stage", 4)
    assert not TrainedModel.load(first_stage).can_reject


def test_a_second_run_is_refused(halfway):
    with lock_workdir(epath.Path(halfway)), pytest.raises(InputError, match="Another run is using"):
        train_and_evaluate(tiny.config(), halfway)
    assert saved(halfway).steps() == [4]


def test_a_run_that_came_and_went_during_the_planning_is_noticed(halfway, copy, monkeypatch):
    first_state = loop._first_state

    def overtaken(*args):
        (copy / "checkpoints/8").rename(halfway / "checkpoints/8")
        return first_state(*args)

    monkeypatch.setattr(loop, "_first_state", overtaken)
    with pytest.raises(InputError, match="Another run is using"):
        train_and_evaluate(tiny.config(), halfway)
    assert saved(halfway).steps() == [4, 8]


@pytest.mark.parametrize("failing", [6, 8])
def test_steps_go_on_during_a_save_whose_failure_stops_the_run(halfway, monkeypatch, failing):
    record, save, went_on = RunLog.record, Checkpoints.save, threading.Event()

    def noted(log, step, *rest):
        record(log, step, *rest)
        if step == 7:
            went_on.set()

    def slow(checkpoints, checkpoint):
        assert checkpoint.step < 6 or went_on.wait(processes.TIMEOUT)
        if checkpoint.step == failing:
            raise InputError("The disk is full.")
        save(checkpoints, checkpoint)

    monkeypatch.setattr(RunLog, "record", noted)
    monkeypatch.setattr(Checkpoints, "save", slow)
    with pytest.raises(InputError, match="disk is full"):
        train_and_evaluate(tiny.config(), halfway)
    assert saved(halfway).steps()[-1] == failing - 2
    assert not (halfway / "results.json").exists()


def test_another_vocabulary_of_the_same_length_is_refused(copy):
    stored = json.loads((copy / "vocabulary.json").read_text())
    (copy / "vocabulary.json").write_text(json.dumps(stored, indent=1))
    TrainedModel.load(copy)
    (copy / "vocabulary.json").write_text(json.dumps(stored | {"words": stored["words"][::-1]}))
    with pytest.raises(InputError, match="not the one that these weights"):
        TrainedModel.load(copy)
    with pytest.raises(InputError, match="not the one that these weights"):
        train_and_evaluate(tiny.config(), copy)
