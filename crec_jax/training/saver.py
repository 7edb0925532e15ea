"""Writes checkpoints in the background, while the devices go on training."""

import concurrent.futures
from collections.abc import Callable
from typing import Self

from crec_jax.storage.checkpoints import BestKeeper, Checkpoint, Checkpoints


class Saver:
    """One save at a time, in order. Leaving the context waits for the last, and raises for it."""

    def __init__(
        self, checkpoints: Checkpoints, keeper: BestKeeper, check_claim: Callable[[], None]
    ) -> None:
        self._checkpoints, self._keeper, self._check_claim = checkpoints, keeper, check_claim
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "save")
        self._pending: concurrent.futures.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._thread:
            self.wait()

    def start(self, checkpoint: Checkpoint) -> None:
        """Begins to write the checkpoint, and then its copy in `best/` if it has earned one."""
        self.wait()
        self._pending = self._thread.submit(self._save, checkpoint)

    def check(self) -> None:
        """Raises if a save has failed, without waiting for one."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Returns once every save is committed, or raises."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _save(self, checkpoint: Checkpoint) -> None:
        self._check_claim()
        self._checkpoints.save(checkpoint)
        self._keeper.offer(checkpoint)
