"""Writing a file so that a reader, or a crash, sees all of it or none."""

import errno
import os
import pathlib
import uuid

from etils import epath


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Whether the path names an object in a bucket."""
    return "://" in os.fspath(path)


def write_atomically(path: str | os.PathLike[str], data: str | bytes) -> None:
    """Replaces a file's content, making its folder if need be. Text is written as UTF-8."""
    content = data.encode() if isinstance(data, str) else data
    try:
        if is_remote(path):  # A bucket has no rename, and needs none: an upload appears whole.
            epath.Path(path).write_bytes(content)
        else:
            _write_and_rename(pathlib.Path(path).expanduser(), content)
    except OSError as error:  # A failed write names no file, and a failed open the partial one.
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), str(path)) from error


def _write_and_rename(target: pathlib.Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
