"""`metrics.jsonl`, the TensorBoard events and the progress bar. Only host 0 writes them."""

import json
import pathlib
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

import jax
import tqdm
from etils import epath
from tensorboardX import record_writer, summary
from tensorboardX.proto import event_pb2

from input_pipeline.files import write_atomically

T = TypeVar("T")

_SECONDS_BETWEEN_WRITES = 10


class RunLog:
    """A bucket can't append, so both files are written whole. A restart drops the rows it redoes."""

    def __init__(self, directory: epath.Path, start: int, total: int, batch_size: int) -> None:
        self._directory, self._batch_size = directory, batch_size
        self._is_writer = jax.process_index() == 0
        self._scratch = tempfile.TemporaryDirectory()
        self._events_file = pathlib.Path(self._scratch.name, "events")
        self._events = record_writer.RecordWriter(str(self._events_file))
        self._events.write(event_pb2.Event(file_version="brain.Event:2").SerializeToString())
        self._lines: list[str] = []
        for row in _earlier_rows(directory / "metrics.jsonl", start) if self._is_writer else []:
            self._add(row)
        self._bar = tqdm.tqdm(
            desc="train",
            total=total,
            initial=start,
            unit="step",
            smoothing=0.05,
            disable=not self._is_writer,
            mininterval=0.2 if sys.stderr.isatty() else 15,
        )
        self._step, self._since, self._waited, self._written = start, time.monotonic(), 0.0, 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()
        self._events.close()
        self._scratch.cleanup()

    def watch(self, batches: Iterator[T]) -> Iterator[T]:
        """Passes batches on, moving the bar and timing the wait for each."""
        asked = time.monotonic()
        for batch in batches:
            self._waited += time.monotonic() - asked
            self._bar.update()
            yield batch
            asked = time.monotonic()

    def speed(self, step: int) -> dict[str, float]:
        """Speed since the last row, and the share of that time spent waiting for data."""
        seconds = time.monotonic() - self._since
        queries = (step - self._step) * self._batch_size
        return {"queries_per_second": queries / seconds, "data_wait": self._waited / seconds}

    def record(self, step: int, values: Mapping[str, float]) -> None:
        """Adds a row."""
        self._add({"step": step, **values, "time": time.time()})
        self._bar.set_postfix(stage=values["stage"], loss=f"{values['loss']:.3f}", refresh=False)
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self.flush()
        self._step, self._since, self._waited = step, time.monotonic(), 0.0

    def flush(self) -> None:
        """Writes the rows. Called before each checkpoint, so that none of its past is lost."""
        if self._is_writer:
            self._events.flush()
            write_atomically(self._directory / "metrics.jsonl", "".join(self._lines))
            write_atomically(
                self._directory / "events.out.tfevents.0.crec_jax", self._events_file.read_bytes()
            )
        self._written = time.monotonic()

    def _add(self, row: dict[str, Any]) -> None:
        self._lines.append(json.dumps(row) + "\n")
        event = event_pb2.Event(step=row["step"], wall_time=row.get("time", 0))
        for name, value in row.items():
            if name not in ("step", "time"):
                event.summary.MergeFrom(summary.scalar(name, value))
        self._events.write(event.SerializeToString())


def _earlier_rows(path: epath.Path, start: int) -> Iterator[dict[str, Any]]:
    for line in path.read_bytes().splitlines() if start and path.exists() else []:
        try:
            row = json.loads(line)
        except ValueError:  # A copy that was cut short is no reason to lose the run.
            continue
        if row["step"] <= start:
            yield row
