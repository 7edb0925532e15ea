"""Reading whole files, from a disk or a bucket, and many at once."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from etils import epath

from input_pipeline.errors import InputError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# A bucket answers in about 50 ms, and a photo takes up to three requests.
_THREADS = 64


def read_bytes(path: str | os.PathLike[str], limit: int, what: str = "") -> bytes:
    """The content of a file that has at most `limit` bytes."""
    try:
        with epath.Path(path).open("rb") as stream:
            # epath's stat() fails when the file's owner has no name, as is usual in containers.
            stream.seek(0, os.SEEK_END)
            if (length := stream.tell()) > limit:
                raise InputError(f"{path} has {length:,} bytes; the limit is {limit:,}.")
            stream.seek(0)
            return stream.read()
    except OSError as error:
        raise InputError(f"Can't read {what}{path}: {error.strerror or error}.") from error


def length(path: str | os.PathLike[str]) -> int | None:
    """A file's size in bytes, or None if it can't be opened."""
    try:
        with epath.Path(path).open("rb") as stream:
            stream.seek(0, os.SEEK_END)
            return stream.tell()
    except OSError:
        return None


def in_parallel(wait_for: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Maps a function that mostly waits. It must not call `in_parallel` itself."""
    return list(_pool(os.getpid()).map(wait_for, items))


@functools.cache
def _pool(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """One for each process, since threads don't survive a fork."""
    return concurrent.futures.ThreadPoolExecutor(_THREADS, "fetch")
