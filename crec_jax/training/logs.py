"""`metrics.jsonl`, the TensorBoard events and the progress bar. Only host 0 writes them."""

import json
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar

import jax
import tqdm
from etils import epath
from PIL import Image

from input_pipeline.files import write_atomically
from input_pipeline.transient import summary

logger = logging.getLogger(__name__)

T = TypeVar("T")
MetricsCallback = Callable[[int, dict[str, float]], object]

_SECONDS_BETWEEN_WRITES = 10


class RunLog:
    """Collects a run's metrics, and writes them from a background thread.

    A bucket can't append, so both files are written whole. A failed write therefore loses nothing:
    it gives a warning, and the next one includes its rows.
    """

    def __init__(
        self,
        directory: epath.Path,
        start: int,
        total: int,
        batch_size: int,
        config: str = "",
        on_metrics: MetricsCallback | None = None,
    ) -> None:
        """Reads the rows of a run that resumes, and drops those of the steps that it will redo.

        Args:
            directory: The workdir.
            start: The number of finished steps.
            total: The number of steps in the whole run.
            batch_size: The number of queries in a step, over all hosts.
            config: The run's config as text, for TensorBoard.
            on_metrics: Is called with the step and the values of each row, on host 0.
        """
        self._batch_size, self._on_metrics = batch_size, on_metrics
        self._files = _LogFiles(directory, start, config) if jax.process_index() == 0 else None
        self._closed = threading.Event()
        self._writer = threading.Thread(target=self._flush_regularly, name="logs", daemon=True)
        self._bar = tqdm.tqdm(
            desc="train",
            total=total,
            initial=start,
            unit="step",
            smoothing=0.05,
            disable=not self._files,
            mininterval=0.2 if sys.stderr.isatty() else 15,
        )
        self._step, self._since, self._waited = start, time.monotonic(), 0.0

    def __enter__(self) -> Self:
        self._writer.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._bar.close()
        self._closed.set()
        if kind is not KeyboardInterrupt:  # A second Ctrl-C waits for no write.
            self._writer.join()
        if kind is None:
            self.flush()

    def watch(self, batches: Iterator[T]) -> Iterator[T]:
        """Passes batches on, moving the progress bar and timing the wait for each."""
        asked = time.monotonic()
        for batch in batches:
            self._waited += time.monotonic() - asked
            self._bar.update()
            yield batch
            asked = time.monotonic()

    def speed(self, step: int) -> dict[str, float]:
        """Returns the speed since the last row, and the share of that time spent on data."""
        seconds = time.monotonic() - self._since
        queries = (step - self._step) * self._batch_size
        return {"queries_per_second": queries / seconds, "data_wait": self._waited / seconds}

    def record(
        self, step: int, values: Mapping[str, float], samples: Image.Image | None = None
    ) -> None:
        """Adds a step's row, and its picture if it has one, without waiting for any file."""
        if self._files:
            self._files.rows.append({"step": step, **values, "time": time.time()})
            if samples:
                self._files.pictures.append((step, samples))
            if self._on_metrics:
                self._on_metrics(step, dict(values))
        self._bar.set_postfix(stage=values["stage"], loss=f"{values['loss']:.3f}", refresh=False)
        self._step, self._since, self._waited = step, time.monotonic(), 0.0

    def flush(self) -> None:
        """Writes the new rows, or warns that it could not. Any thread may call this."""
        if self._files:
            self._files.write()

    def _flush_regularly(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_WRITES):
            self.flush()


class _LogFiles:
    """The log files. The training thread appends to `rows` and `pictures`; others call `write`."""

    def __init__(self, directory: epath.Path, start: int, config: str) -> None:
        from crec_jax.training import events  # Slow: tensorboardX imports PyTorch if it is there.

        self.rows = _earlier_rows(directory, start)
        self.pictures: list[tuple[int, Image.Image]] = []  # Those that are not written yet.
        self._directory, self._encoder = directory, events
        self._lines: list[str] = []
        self._events = [events.header(config)]
        self._num_written, self._is_failing = 0, False
        self._lock = threading.Lock()

    def write(self) -> None:
        with self._lock:
            for row in self.rows[len(self._lines) :]:
                self._lines.append(json.dumps(row) + "\n")
                self._events.append(self._encoder.record(row))
            if len(self._lines) == self._num_written and not self.pictures:
                return
            try:
                write_atomically(self._directory / "metrics.jsonl", "".join(self._lines))
                # Written in place, because a running TensorBoard holds the file open.
                file = self._directory / "events.out.tfevents.0.crec_jax"
                file.write_bytes(b"".join(self._events))
                while self.pictures:
                    self._write_picture(*self.pictures[0])
                    del self.pictures[0]
            except Exception as error:  # A bucket's errors share no base class.
                if not self._is_failing:
                    logger.warning(
                        "Writing the logs in %s failed: %s\nTraining goes on, and tries again.",
                        self._directory,
                        summary(error),
                    )
                self._is_failing = True
                return
            if self._is_failing:
                logger.info("The logs in %s are up to date again.", self._directory)
            self._num_written, self._is_failing = len(self._lines), False

    def _write_picture(self, step: int, picture: Image.Image) -> None:
        """Each picture has a file of its own, so that it isn't written again with every row."""
        file = self._directory / "samples" / f"events.out.tfevents.{step:010d}.crec_jax"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(self._encoder.header() + self._encoder.picture(step, picture))


def _earlier_rows(directory: epath.Path, start: int) -> list[dict[str, Any]]:
    path, rows = directory / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if start and path.exists() else []:
        try:
            if (row := json.loads(line))["step"] <= start:
                rows.append(row)
        except (ValueError, KeyError, TypeError):  # A damaged line is no reason to lose the run.
            continue
    return rows
