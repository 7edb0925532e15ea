"""`metrics.jsonl`, the TensorBoard events and the progress bar. Only host 0 writes them."""

import json
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

import jax
import tqdm
from etils import epath

from input_pipeline.errors import InputError
from input_pipeline.files import write_atomically

T = TypeVar("T")

_SECONDS_BETWEEN_WRITES = 10


class RunLog:
    """A bucket can't append, so both files are written whole. A restart drops rows it redoes."""

    def __init__(self, directory: epath.Path, start: int, total: int, batch_size: int) -> None:
        self._directory, self._batch_size = directory, batch_size
        self._is_writer = jax.process_index() == 0
        self._unwritten = _earlier_rows(directory, start) if self._is_writer else []
        self._lines: list[str] = []
        self._events: list[bytes] = []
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
        if self._is_writer:
            self._unwritten.append({"step": step, **values, "time": time.time()})
        self._bar.set_postfix(stage=values["stage"], loss=f"{values['loss']:.3f}", refresh=False)
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self.flush()
        self._step, self._since, self._waited = step, time.monotonic(), 0.0

    def flush(self) -> None:
        """Writes the rows. Called before each checkpoint, so that none of its past is lost."""
        if not self._unwritten:
            return
        from crec_jax.training import events  # Slow: tensorboardX imports PyTorch if it is there.

        self._lines += [json.dumps(row) + "\n" for row in self._unwritten]
        self._events += map(events.record, self._unwritten)
        self._unwritten = []
        try:
            write_atomically(self._directory / "metrics.jsonl", "".join(self._lines))
            # In place, since a running TensorBoard holds the file open. A restart rebuilds it.
            file = self._directory / "events.out.tfevents.0.crec_jax"
            file.write_bytes(events.header() + b"".join(self._events))
        except OSError as error:
            raise InputError(
                f"Writing the logs in {self._directory} failed: {error}\n"
                "The checkpoints are kept. Once that is fixed, the same command resumes."
            ) from error
        self._written = time.monotonic()


def _earlier_rows(directory: epath.Path, start: int) -> list[dict[str, Any]]:
    path, rows = directory / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if start and path.exists() else []:
        try:
            if (row := json.loads(line))["step"] <= start:
                rows.append(row)
        except (ValueError, KeyError, TypeError):  # A damaged line is no reason to lose the run.
            continue
    return rows
