"""The answers to many photos, as a JSON Lines file that a later run can add to.

No answer is ever deleted. One that no longer holds, because its photo has changed or because an
earlier release gave it, moves to a second file when its question is asked again.
"""

import contextlib
import dataclasses
import hashlib
import json
import pathlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import filelock
import numpy as np

from crec_jax.config import flat_config
from crec_jax.photos.model import PhotosFamily
from crec_jax.predict.loading import TrainedModel
from crec_jax.result import Result
from input_pipeline.boxes import Size
from input_pipeline.errors import InputError
from input_pipeline.files import write_atomically

# Raise this in any release in which the same weights give other answers, or `Result` changes.
# A line without a revision is of revision 1.
REVISION = 2

_RESULT_KEYS = [field.name for field in dataclasses.fields(Result)]
# The keys that an answer has in every revision.
_COMMON_KEYS = {"image", "query", "found", "image_size", "image_hash", "settings_hash"}
_LINE_START = b'{"image": '
# After a power cut, the blocks that never reached the disk read as zero bytes. Text in UTF-16 or
# UTF-32 has zero bytes too, but never this many in a row.
_LOST_BLOCK = bytes(8)
_HASH_DIGITS = 16
_SPEED_KEYS = ("eval.", "data.workers")  # These config keys change no answer.


class Stamp(NamedTuple):
    """Identifies the photo that an answer was given for."""

    image_size: Size
    image_hash: str


def hash_of(data: bytes) -> str:
    """The start of the SHA-256, which is enough to tell one version of a file from another."""
    return hashlib.sha256(data).hexdigest()[:_HASH_DIGITS]


def settings_hash(
    model: TrainedModel,
    threshold: float,
    top_k: int | None,
    all_instances: bool = False,
    masks: bool | str = False,
) -> str:
    """Hashes everything that decides an answer, other than the photo and the query.

    Args:
        model: The model that answers.
        threshold: The probability from which a query is found.
        top_k: The limit on boxes for each query, if there is one.
        all_instances: Whether each query gives every object that fits.
        masks: The model that gives the masks, if any does.

    Returns:
        A hash that is equal for two runs only if their answers may share a file.
    """
    config = {k: v for k, v in flat_config(model.config).items() if not k.startswith(_SPEED_KEYS)}
    weights = {name: hash_of(np.asarray(x).tobytes()) for name, x in model.weights.items()}
    if isinstance(model.family, PhotosFamily):
        for name, detector in model.family.detectors.items():
            weights[" ".join(name)] = hash_of(np.concatenate(detector).tobytes())
    options = [float(threshold), top_k, all_instances, masks]
    parts = [REVISION, config, weights, model.calibration, options]
    return hash_of(json.dumps(parts, sort_keys=True).encode())


class AnswerFile:
    """An index of the answers in a file. The answers themselves stay on disk.

    Attributes:
        path: The file.
        outdated_path: The file that receives the answers that no longer hold.
        settings: The `settings_hash` of this run.
        stamps: For each image in the file, the photo that its last answer was given for.
        num_earlier: How many of the answers an earlier release gave. `queries` and `read` leave
            these out, so they never reach an export.
    """

    def __init__(self, path: pathlib.Path, settings: str) -> None:
        """Indexes the file, and makes it if it is missing.

        Args:
            path: A local file.
            settings: The `settings_hash` of this run.

        Raises:
            InputError: A line is not an answer, or this release gave it with other settings.
        """
        self.path, self.settings = path, settings
        self.outdated_path = path.with_name(f"{path.name}.outdated")
        path.touch()
        self._index()

    def queries(self, image: str) -> Collection[str]:
        """The queries that have been answered for an image."""
        return self._offsets.get(image, {}).keys()

    def read(self, image: str, queries: Iterable[str]) -> list[Result]:
        """Reads stored answers.

        Args:
            image: The photo's name in the file.
            queries: Queries that have been answered for it.

        Returns:
            A result for each query.
        """
        results = []
        with self.path.open("rb") as file:
            for query in queries:
                file.seek(self._offsets[image][query])
                line = json.loads(file.readline().rstrip(b"\0"))
                results.append(Result(**{key: line[key] for key in _RESULT_KEYS}))
        return results

    def prepare(self, hashes: Mapping[str, str], queries: Mapping[str, Collection[str]]) -> int:
        """Gets the file ready for a run's answers.

        It drops error lines and whatever a crash left of a line. It moves two kinds of answers to
        `outdated_path`: those for another version of a photo, and those that an earlier release
        gave to this run's queries.

        Args:
            hashes: The present `hash_of` each photo that is in the file and could be read.
            queries: This run's queries for each of those photos.

        Returns:
            The number of answers that were moved.
        """
        kept: list[bytes] = []
        outdated: list[bytes] = []
        for _, text, line in self._answers():
            image = line["image"]
            is_outdated = image in hashes and (
                line["image_hash"] != hashes[image]
                or (_is_earlier(line) and line["query"] in queries[image])
            )
            (outdated if is_outdated else kept).append(text.rstrip() + b"\n")
        if outdated:  # This write comes first, so that a crash between the two loses nothing.
            before = self.outdated_path.read_bytes() if self.outdated_path.exists() else b""
            write_atomically(self.outdated_path, before + b"".join(outdated))
        if (content := b"".join(kept)) != self.path.read_bytes():
            write_atomically(self.path, content)
            self._index()
        return len(outdated)

    def add(self, image: str, stamp: Stamp, results: Iterable[Result]) -> list[str]:
        """Appends a photo's answers.

        Args:
            image: The photo's name in the file.
            stamp: The photo that the model was shown.
            results: Its answers.

        Returns:
            The lines that were appended.

        Raises:
            InputError: The file can't be written.
        """
        self.stamps[image], lines = stamp, []
        origin = {**stamp._asdict(), "settings_hash": self.settings, "revision": REVISION}
        for result in results:
            lines.append(json.dumps({"image": image, **dataclasses.asdict(result), **origin}))
            self._offsets.setdefault(image, {})[result.query] = self._append(lines[-1])
        return lines

    def add_error(self, image: str, error: InputError) -> list[str]:
        """Appends the line of a photo that failed.

        Args:
            image: The photo's name in the file.
            error: Why it failed.

        Returns:
            The one line that was appended.

        Raises:
            InputError: The file can't be written.
        """
        self._append(line := json.dumps({"image": image, "error": str(error)}))
        return [line]

    def _append(self, line: str) -> int:
        try:
            with self.path.open("ab") as file:
                offset = file.tell()
                file.write(line.encode() + b"\n")
        except OSError as error:
            raise InputError(
                f"Can't write to {self.path}: {error.strerror}. The same command resumes."
            ) from error
        return offset

    def _index(self) -> None:
        self.stamps: dict[str, Stamp] = {}
        self.num_earlier = 0
        self._offsets: dict[str, dict[str, int]] = {}  # By image, and then by query.
        for offset, _, line in self._answers():
            self.stamps[line["image"]] = Stamp(line["image_size"], line["image_hash"])
            if _is_earlier(line):
                self.num_earlier += 1
            else:
                self._offsets.setdefault(line["image"], {})[line["query"]] = offset

    def _answers(self) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
        """Yields the offset, the text and the content of each whole answer."""
        offset = 0
        with self.path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                text = raw.rstrip(b"\0")
                if line := self._parse(text, f"{self.path}, line {number}"):
                    yield offset, text, line
                offset += len(raw)

    def _parse(self, text: bytes, origin: str) -> dict[str, Any] | None:
        """Returns an answer, or None for a blank line, an error line or a damaged line."""
        try:
            line = json.loads(text.decode("utf-8-sig"))
        except ValueError:
            if not text.strip() or _is_cut_short(text):
                return None
            line = None
        keys = line.keys() if isinstance(line, dict) else set()
        if keys == {"image", "error"}:
            return None
        if keys >= _COMMON_KEYS and _is_earlier(line):
            return line
        if keys >= _COMMON_KEYS and line["settings_hash"] != self.settings:
            raise InputError(
                f"{origin} was answered with another model, --threshold, --top_k, --all, --masks "
                "or --skip_verifier. Choose another --output, or delete the file to start again."
            )
        if not keys >= {*_COMMON_KEYS, *_RESULT_KEYS}:
            raise InputError(f"{origin} is not an answer of predict. Choose another --output.")
        return line


def _is_earlier(line: Mapping[str, Any]) -> bool:
    return line.get("revision", 1) in range(REVISION)


def _is_cut_short(text: bytes) -> bool:
    """Whether the text is what a kill or a power cut left of an answer's line."""
    start, lost_block, _ = text.partition(_LOST_BLOCK)
    is_unfinished = bool(lost_block) or not text.endswith(b"\n")
    return is_unfinished and _LINE_START.startswith(start[: len(_LINE_START)])


@contextlib.contextmanager
def open_answers(path: pathlib.Path, settings: str) -> Iterator[AnswerFile]:
    """Opens an answer file, and locks it against other runs until the block ends.

    Args:
        path: A local file, which need not exist.
        settings: The `settings_hash` of this run.

    Yields:
        The indexed file.

    Raises:
        InputError: Another run holds the lock, or `AnswerFile` refuses the content.
    """
    path = path.expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path.with_name(f".{path.name}.lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another run is writing {path}.") from None
    with lock:
        yield AnswerFile(path, settings)
