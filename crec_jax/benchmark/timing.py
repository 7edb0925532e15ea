"""Timing a function against a matrix product."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

PRODUCT_SIDE = 2048
PRODUCT_FLOPS = 2 * PRODUCT_SIDE**3
_PRODUCTS_PER_ROUND = 5


class Spread(NamedTuple):
    """A median, with the least and the greatest value."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: list[float]) -> Self:
        """Summarises repeated measurements."""
        return cls(statistics.median(values), min(values), max(values))


class Timing(NamedTuple):
    """In seconds, for one call."""

    seconds: Spread
    product_seconds: Spread  # Of the products that ran between the calls.
    compile_seconds: float  # What the first call took beyond the median.


class Stopwatch:
    """Alternates a workload with the product, so that a machine's changing load slows both."""

    def __init__(self, repeats: int) -> None:
        self._repeats = repeats
        self._matrix = jax.random.uniform(jax.random.key(0), (PRODUCT_SIDE, PRODUCT_SIDE)) + 0.5
        self._multiply = jax.jit(lambda x: jnp.dot(x, x, precision="highest"))
        self._product_seconds()

    def time(self, work: Callable[[], Any]) -> Timing:
        """The first two calls aren't counted: one compiles, the other settles the buffers."""
        first, _ = seconds_of(work), seconds_of(work)
        rounds = [(seconds_of(work), self._product_seconds()) for _ in range(self._repeats)]
        own, product = (Spread.of(list(column)) for column in zip(*rounds, strict=True))
        return Timing(own, product, max(first - own.median, 0))

    def _product_seconds(self) -> float:
        return statistics.median(
            seconds_of(lambda: self._multiply(self._matrix)) for _ in range(_PRODUCTS_PER_ROUND)
        )


def seconds_of(work: Callable[[], Any]) -> float:
    """Wall time, until the devices have finished."""
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def peak_bytes() -> int:
    """The most memory held so far: by the first accelerator, or else by this process."""
    if device := jax.local_devices()[0].memory_stats():
        return device["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
