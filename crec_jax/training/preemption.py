"""Turns SIGTERM, Ctrl-C and preemption notices into a step at which every host stops."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils


@contextlib.contextmanager
def stop_requests(start: int) -> Iterator[Callable[[int], bool]]:
    """Yields a test to call with the number of finished steps: `start` first, then each in turn."""
    is_cluster, is_requested = jax.distributed.is_initialized(), False

    def must_stop(step: int) -> bool:
        # Counted from 0 on every start, since JAX answers a notice before its first call with 0.
        return is_requested or multihost_utils.reached_preemption_sync_point(step - start)

    def request(number: int, frame: object) -> None:
        nonlocal is_requested
        # Not through `logging`: the signal may have interrupted a write to the same stream.
        with contextlib.suppress(OSError):  # Ctrl-C also ends the `tee` that reads it.
            os.write(2, b"\nSaving and stopping. Ctrl-C now stops at once, without saving.\n")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if is_cluster:
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            is_requested = True

    # In a cluster, SIGTERM belongs to JAX's preemption service, which agrees on the step.
    numbers = [signal.SIGINT] if is_cluster else [signal.SIGINT, signal.SIGTERM]
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.signal(number, request) for number in numbers if is_main}
    try:
        yield must_stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
