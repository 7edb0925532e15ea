"""Reading a Hugging Face model, by hub name or from a folder, without PyTorch."""

import functools
import hashlib
import json
import pathlib
import re
from typing import Any, Self

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub.utils import httpx  # The client that this version of the hub uses.

from input_pipeline.errors import InputError

Params = dict[str, Any]

WEIGHTS = "model.safetensors"
_COMMIT = re.compile("[0-9a-f]{40}")


class HubModel:
    """A model's config and weights. Tensors are read on demand, in Linen's layout."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        """`name` is a folder or a hub name; `revision` pins the latter to a commit."""
        self.name = name
        self._is_local = pathlib.Path(name).is_dir()
        self.folder = pathlib.Path(name) if self._is_local else _download(name, revision)
        try:
            self.config: dict[str, Any] = json.loads((self.folder / "config.json").read_bytes())
            self._file = safetensors.safe_open(self.folder / WEIGHTS, framework="numpy")
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(
                f"Can't read the model {name}: {error}. Expected config.json and {WEIGHTS} "
                f"in {self.folder}, as `save_pretrained` writes them."
            ) from error
        self._keys = frozenset(self._file.keys())

    @classmethod
    def named(cls, source: str) -> Self:
        """A folder, a hub name, or a hub name with "@" and a revision."""
        name, _, revision = source.partition("@")
        return cls(source) if pathlib.Path(source).is_dir() else cls(name, revision or None)

    @functools.cached_property
    def revision(self) -> str:
        """What identifies these weights: the hub's commit, or a folder's SHA-256."""
        if not self._is_local:
            return self.folder.name
        with (self.folder / WEIGHTS).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def expect(self, model_type: str) -> None:
        """Refuses a model of another architecture."""
        if (found := self.config.get("model_type")) != model_type:
            raise InputError(f"{self.name} is a {found!r} model; expected a {model_type!r} one.")

    def file(self, name: str) -> pathlib.Path:
        """A file that must come with the weights, such as a tokenizer's."""
        if not (path := self.folder / name).is_file():
            raise InputError(f"{self.name} has no {name}; save its tokenizer beside its weights.")
        return path

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def tensor(self, key: str) -> np.ndarray:
        """One tensor as stored, in float32."""
        if key not in self:
            raise InputError(f"{self.name} has no weight {key!r}; is it the right kind of model?")
        return self._file.get_tensor(key).astype(np.float32, copy=False)

    def dense(self, prefix: str) -> Params:
        """A `torch.nn.Linear` as the parameters of `nn.Dense`."""
        params = {"kernel": self.in_place(f"{prefix}.weight").T}
        if f"{prefix}.bias" in self:
            params["bias"] = self.tensor(f"{prefix}.bias")
        return params

    def norm(self, prefix: str) -> Params:
        """A `torch.nn.LayerNorm` as the parameters of `nn.LayerNorm`."""
        # The original BERT checkpoints keep TensorFlow's names.
        scale, bias = ("gamma", "beta") if f"{prefix}.gamma" in self else ("weight", "bias")
        return {"scale": self.tensor(f"{prefix}.{scale}"), "bias": self.tensor(f"{prefix}.{bias}")}

    def in_place(self, key: str) -> np.ndarray:
        """`tensor`, read-only: the copy that safetensors makes would slow every command."""
        if key not in self or self._layout[0][key]["dtype"] != "F32":
            return self.tensor(key)
        entry, data = self._layout[0][key], self._layout[1]
        return data[slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"])

    @functools.cached_property
    def _layout(self) -> tuple[dict[str, Any], np.ndarray]:
        """The header, which opening `_file` has checked, and the bytes after it."""
        mapped = np.asarray(np.memmap(self.folder / WEIGHTS, mode="r"))
        end = 8 + int(mapped[:8].view("<u8")[0])
        return json.loads(mapped[8:end].tobytes()), mapped[end:]


def _download(name: str, revision: str | None) -> pathlib.Path:
    try:
        # A pinned commit can't change, so a copy at hand saves asking the hub.
        if revision and _COMMIT.fullmatch(revision):
            cached = huggingface_hub.try_to_load_from_cache(name, WEIGHTS, revision=revision)
            if isinstance(cached, str):
                return pathlib.Path(cached).parent
        # The weights come last, so that having them means having the rest.
        huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=["*.json", "*.txt", "*.model"]
        )
        return pathlib.Path(
            huggingface_hub.hf_hub_download(name, WEIGHTS, revision=revision)
        ).parent
    except (OSError, ValueError, httpx.HTTPError) as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(
            f"Can't get the model {name!r}: it is not a folder, and the Hugging Face hub said: "
            f"{reason.rstrip('.')}. Check the name and the connection, or download the model "
            "elsewhere and give its folder."
        ) from error
