"""Reading annotation files, within a size limit and with errors that name the file."""

import json
import os
from typing import Any

from etils import epath

from input_pipeline.errors import InputError

MAX_FILE_BYTES = 1_000_000_000  # COCO's largest instances file has about 470 MB.


def read_bytes(path: epath.Path) -> bytes:
    """The content of a file on disk or in a bucket."""
    try:
        with path.open("rb") as stream:
            stream.seek(0, os.SEEK_END)  # Not stat(): see images.read_file.
            if (length := stream.tell()) > MAX_FILE_BYTES:
                raise InputError(
                    f"{path} has {length:,} bytes; the limit is {MAX_FILE_BYTES:,}. "
                    "Split it into several files."
                )
            stream.seek(0)
            return stream.read()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror or error}.") from error


def read_text(path: epath.Path) -> str:
    """The content of a UTF-8 file, with or without a byte-order mark."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not UTF-8. "
            'Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).'
        ) from error


def read_json(path: epath.Path) -> Any:
    """The value that a JSON file holds."""
    return parse_json(read_text(path), path)


def parse_json(text: str, path: epath.Path, first_line: int = 1) -> Any:
    """Parses JSON that starts on `first_line` of a file."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        hint = " JSON Lines needs a name ending in .jsonl." if error.msg == "Extra data" else ""
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: "
            f"not valid JSON ({error.msg}).{hint}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, in the JSON from line {first_line}: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # A second "train" would otherwise replace the first in silence.
    value = dict(pairs)
    if len(value) < len(pairs):
        repeated = next(key for key, item in pairs if value.pop(key, pairs) is pairs)
        raise ValueError(f"the key {repeated!r} appears twice in one object; keep one")
    return value
