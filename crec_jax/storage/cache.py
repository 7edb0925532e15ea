"""Frozen features on disk. A file appears whole or not at all, so any run can be resumed."""

import dataclasses
import hashlib
import os

import numpy as np
import platformdirs
import safetensors
import safetensors.numpy
from etils import epath

from input_pipeline.errors import InputError
from input_pipeline.featurizer import Arrays
from input_pipeline.files import write_atomically


def content_key(data: bytes) -> str:
    """Names a file's content, wherever it lies and whatever it is called."""
    return hashlib.sha256(data).hexdigest()


@dataclasses.dataclass(frozen=True)
class Cache:
    """A folder of named arrays, all made by the same encoders."""

    folder: epath.Path

    def keys(self) -> list[str]:
        """Everything stored so far."""
        return sorted(path.stem for path in self.folder.glob("*.safetensors"))

    def __contains__(self, key: str) -> bool:
        return self._path(key).exists()

    def read(self, key: str) -> Arrays:
        """What was written under this key."""
        try:
            return safetensors.numpy.load(self._path(key).read_bytes())
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(
                f"Can't read the cached features {self._path(key)}: {error}. "
                "Delete that file and run again."
            ) from error

    def write(self, key: str, arrays: Arrays) -> None:
        """Stores arrays under a key."""
        data = safetensors.numpy.save({k: np.ascontiguousarray(x) for k, x in arrays.items()})
        try:
            write_atomically(self._path(key), data)
        except OSError as error:
            raise InputError(
                f"Can't write to the feature cache {self.folder}: {error.strerror or error}. "
                "Set CREC_CACHE to another folder."
            ) from error

    def _path(self, key: str) -> epath.Path:
        return self.folder / f"{key}.safetensors"


def user_cache(kind: str, key: str) -> Cache:
    """The folder for one kind of feature, under CREC_CACHE or the user's cache folder."""
    root = os.environ.get("CREC_CACHE") or platformdirs.user_cache_dir("crec_jax")
    return Cache(epath.Path(root).expanduser() / f"{kind}-{key}")
