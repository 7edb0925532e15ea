"""Progress and resumption for the slow stages of generation."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import tqdm
from etils import epath

from input_pipeline.files import write_atomically


class Journal:
    """Keeps finished chunks of work in a folder, so that a second run skips them.

    A chunk's file is named after a hash of its stage and inputs, so changed annotations never
    meet stale results. Without a folder nothing is kept.
    """

    def __init__(self, folder: epath.Path | None = None, chunk_size: int = 1000) -> None:
        self._folder, self._chunk_size = folder, chunk_size

    def map(
        self, function: Callable[[Sequence[Any]], list[Any]], items: Sequence[Any], stage: str
    ) -> list[Any]:
        """Applies a batch function to the items; items and results must be fit for JSON."""
        results: list[Any] = []
        with tqdm.tqdm(total=len(items), desc=stage, mininterval=2) as progress:
            for start in range(0, len(items), self._chunk_size):
                chunk = items[start : start + self._chunk_size]
                results += json.loads(self._run(function, chunk, stage))
                progress.update(len(chunk))
        return results

    def discard(self) -> None:
        """Deletes the kept chunks, once the output is safe."""
        if self._folder is not None and self._folder.exists():
            self._folder.rmtree()

    def _run(
        self, function: Callable[[Sequence[Any]], list[Any]], chunk: Sequence[Any], stage: str
    ) -> str:
        if self._folder is None:
            return json.dumps(function(chunk))
        digest = hashlib.sha256(json.dumps([stage, chunk]).encode()).hexdigest()
        path = self._folder / f"{digest[:32]}.json"
        if path.exists():
            return path.read_text()
        text = json.dumps(function(chunk))
        write_atomically(path, text)
        return text
