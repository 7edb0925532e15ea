"""Turns SIGTERM, Ctrl-C and preemption notices into a step at which every host stops."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def stop_requests(start: int) -> Iterator[Callable[[int], bool]]:
    """Yields a test to call after every step, with the number of finished steps."""
    is_cluster = jax.distributed.is_initialized()
    reached = multihost_utils.reached_preemption_sync_point
    # JAX answers a notice from before the first call with step 0, wherever the run resumes.
    requested = is_cluster and (reached(0) or reached(start))

    def request(number: int, frame: object) -> None:
        nonlocal requested
        logger.warning("Saving and stopping after this step. Press Ctrl-C again to stop at once.")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if is_cluster:
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            requested = True

    # In a cluster, SIGTERM belongs to JAX's preemption service, which agrees on the step.
    numbers = [signal.SIGINT] if is_cluster else [signal.SIGINT, signal.SIGTERM]
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.signal(number, request) for number in numbers if is_main}
    try:
        yield lambda step: requested or (is_cluster and reached(step))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
