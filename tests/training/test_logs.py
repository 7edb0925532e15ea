import json
import threading

from etils import epath
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from crec_jax.training import logs
from crec_jax.training.logs import RunLog

EVENTS = "events.out.tfevents.0.crec_jax"


def log_steps(folder, start, end, loss):
    with RunLog(epath.Path(folder), start, 9, batch_size=1) as log:
        for step in range(start + 1, end + 1):
            log.record(step, {"loss": loss, "stage": 1})
        log.flush()
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_restart_replaces_the_rows_it_redoes_and_skips_damaged_ones(tmp_path):
    log_steps(tmp_path, 0, 4, loss=1.0)
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(b'[]\n{}\n\xff\n{"step": 1, "lo')
    rows = log_steps(tmp_path, 2, 3, loss=2.0)
    assert [(row["step"], row["loss"]) for row in rows] == [(1, 1), (2, 1), (3, 2)]


def test_the_events_are_what_tensorboardx_writes_and_reach_an_open_reader(tmp_path):
    log_steps(tmp_path, 0, 1, loss=1.0)
    with (tmp_path / EVENTS).open("rb") as tensorboard:
        rows = log_steps(tmp_path, 1, 3, loss=2.0)
        written = tensorboard.read()
    reference = RecordWriter(str(tmp_path / "reference"))
    reference.write(Event(file_version="brain.Event:2").SerializeToString())
    for row in rows:
        event = Event(step=row["step"], wall_time=row["time"])
        for name, tag in {"loss": "loss/total", "stage": "optimizer/stage"}.items():
            event.summary.MergeFrom(scalar(tag, row[name]))
        reference.write(event.SerializeToString())
    reference.close()
    assert written == (tmp_path / "reference").read_bytes()


def test_a_failed_write_warns_once_and_is_retried(tmp_path, caplog):
    (tmp_path / EVENTS).symlink_to("/dev/full")
    with RunLog(epath.Path(tmp_path), 0, 9, batch_size=1) as log:
        log.record(1, {"loss": 1.0, "stage": 1})
        log.flush()
        log.flush()
        assert caplog.text.count("No space left") == 1
        (tmp_path / EVENTS).unlink()
    assert b"loss" in (tmp_path / EVENTS).read_bytes()


def test_training_does_not_wait_for_a_write(tmp_path, monkeypatch):
    started, released, write = threading.Event(), threading.Event(), logs.write_atomically

    def stalled(*args):
        assert threading.current_thread() is not threading.main_thread() or released.is_set()
        started.set()
        assert released.wait(600)
        write(*args)

    monkeypatch.setattr(logs, "_SECONDS_BETWEEN_WRITES", 0.01)
    monkeypatch.setattr(logs, "write_atomically", stalled)
    with RunLog(epath.Path(tmp_path), 0, 9, batch_size=1) as log:
        log.record(1, {"loss": 1.0, "stage": 1})
        assert started.wait(600)
        log.record(2, {"loss": 1.0, "stage": 1})
        released.set()
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2
