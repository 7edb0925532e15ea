"""Reading whole files, from a disk or a bucket."""

import os

from etils import epath

from input_pipeline.errors import InputError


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
