"""Reads and writes the files of a workdir."""

import json
import os
import pathlib
import re
import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from etils import epath
from ml_collections import ConfigDict

from crec_jax.weights import Weights
from crec_jax.workdir import migrate
from crec_jax.workdir.checkpoints import Checkpoint, Checkpoints, forget_listings
from input_pipeline.cache import content_key
from input_pipeline.errors import InputError
from input_pipeline.files import is_remote, write_atomically

FORMAT_VERSION = 3
SHIPPED = pathlib.Path(__file__).parent.parent / "photos" / "shipped"

_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(@\S+)?", re.ASCII)
# All that is downloaded of a workdir on the hub. These files hold only JSON and arrays.
_SHARED_FILES = (
    "config.json", "vocabulary.json", "training_photos.json", "best/*", "words-*.safetensors",
    "detectors.safetensors",
)  # fmt: skip

PathLike = str | os.PathLike[str]


class Run(NamedTuple):
    """The description of a run, which `config.json` stores."""

    config: ConfigDict
    stage_steps: tuple[int, int]
    data_fingerprint: str  # A hash of the training rows and their order.
    # The calibration of `init_from`. It is used until the run fits its own on held-out pairs.
    calibration: Mapping[str, Any] = types.MappingProxyType({})
    photos_fingerprint: str = ""  # A hash of the training photos' bytes; empty if unknown.
    base_revision: str = ""  # The revision of an adapter's LVLM; empty if unknown.
    predates: tuple[str, ...] = ()  # The config keys that the run began without.
    has_false_queries: bool = True  # Whether the second stage has queries that match nothing.
    parent_can_reject: bool = False  # Whether the model of `init_from` could reject a query.
    # What `this_code` gave when the run began, and whenever it went on under another source.
    code: tuple[Mapping[str, str], ...] = ()

    def can_reject(self, step: int) -> bool:
        """Whether training has taught the weights at this step to reject a false query."""
        if step <= self.stage_steps[0]:  # The first stage doesn't train an inherited head.
            return self.parent_can_reject
        loss = self.config.loss
        return self.has_false_queries and bool(loss.counterfactual_weight or loss.word_weight)


def widened(weights: Weights) -> Weights:
    """Converts float16 weights, as the shipped model stores them, to float32."""
    return {path: x.astype("f") if x.dtype == "float16" else x for path, x in weights.items()}


def is_hub_name(path: PathLike | None) -> bool:
    """Whether a string is "owner/name" or "owner/name@revision", and no local path.

    If the owner is a local folder, as in a mistyped "runs/mine", the hub is not asked.
    """
    match = _HUB_NAME.fullmatch(path) if isinstance(path, str) else None
    return bool(match and not pathlib.Path(match["owner"]).exists())


class Workdir:
    """The folder of one run, which is local or a gs:// path."""

    def __init__(self, path: PathLike) -> None:
        local = not is_remote(path)
        self.path = epath.Path(pathlib.Path(path).expanduser().absolute() if local else path)
        self.checkpoints = self.path / "checkpoints"
        self.best = self.path / "best"
        self._config = self.path / "config.json"
        self._photos = self.path / "training_photos.json"
        forget_listings(self.path)

    @classmethod
    def named(cls, path: PathLike | None) -> Self:
        """Opens a trained model's workdir for reading.

        Args:
            path: A local or gs:// path, or a name on the Hugging Face hub, which is downloaded.
                None or "shipped" is the model that ships with the package.

        Returns:
            The workdir.

        Raises:
            InputError: The download failed, or the hub's model is no workdir.
        """
        if is_hub_name(path):
            from crec_jax.pretrained.hub import download_files  # Most commands never need it.

            workdir = cls(download_files(str(path), _SHARED_FILES))
            if not (workdir.holds_run() and workdir.best.exists()):
                raise InputError(
                    f"{path} on the Hugging Face hub is not a workdir: expected the config.json "
                    "and the folder best/ that `train` writes."
                )
            return workdir
        return cls(SHIPPED if path is None or path == "shipped" else path)

    def holds_run(self) -> bool:
        """Whether a run has started here."""
        return self._config.exists()

    def read_run(self) -> Run:
        """Reads `config.json`, and migrates it if an earlier release wrote it.

        Returns:
            The run's description, in today's format.

        Raises:
            InputError: The file is missing or damaged, or a later release wrote it.
        """
        if not self.holds_run():
            raise InputError(f"{self.path} is not a workdir: it has no config.json.")
        try:
            stored = json.loads(self._config.read_bytes())
            if (version := stored["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade crec_jax."
                )
            fields = migrate.upgrade_run(stored)
            run = Run(**{name: fields[name] for name in Run._fields if name in fields})
            first, second = run.stage_steps
            calibration, code = dict(run.calibration), tuple(map(dict, run.code))
            return run._replace(stage_steps=(first, second), calibration=calibration, code=code)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self._config} is damaged, or not from crec_jax: {error!r}"
            ) from error

    def write_run(self, run: Run) -> None:
        """Writes `config.json`, which makes this folder a workdir."""
        stored = {"format_version": FORMAT_VERSION, **run._asdict()}
        stored |= {"config": run.config.to_dict(), "calibration": dict(run.calibration)}
        write_atomically(self._config, json.dumps(stored, indent=2) + "\n")

    def read_best(self) -> Checkpoint:
        """Reads the weights that commands use.

        Returns:
            The weights of `best/`, or else the EMA weights of the newest checkpoint, as float32.

        Raises:
            InputError: No checkpoint can be read, or the vocabulary doesn't belong to it.
        """
        if not (best := Checkpoints(self.best).newest()):
            if not (last := Checkpoints(self.checkpoints).newest()):
                raise InputError(f"{self.path} has no checkpoint that can be read. Train it first.")
            best = last.ema_weights()
        self.check_vocabulary(best)
        return best._replace(arrays=widened(best.arrays))

    def vocabulary_metadata(self) -> dict[str, str]:
        """Returns the checkpoint metadata that ties weights to `vocabulary.json`: its hash."""
        words = self._read_words()
        return {} if words is None else {"vocabulary": content_key(json.dumps(words).encode())[:16]}

    def check_vocabulary(self, weights: Checkpoint) -> None:
        """Checks that `vocabulary.json` is the one that some weights were trained with.

        Args:
            weights: A checkpoint of flat weights. If it holds no hash of its vocabulary, only the
                number of words is compared.

        Raises:
            InputError: The file is missing, damaged or another run's.
        """
        table = weights.arrays.get("params/text/words/embedding")
        if expected := weights.metadata.get("vocabulary"):
            belongs = expected == self.vocabulary_metadata().get("vocabulary")
        else:
            belongs = table is None or len(table) == len(self._read_words() or ()) + 1
        if not belongs:
            raise InputError(
                f"{self.path / 'vocabulary.json'} is missing or damaged, or is not the one that "
                "these weights were trained with. Put back that run's own file."
            )

    def _read_words(self) -> list[str] | None:
        try:
            return list(json.loads((self.path / "vocabulary.json").read_bytes())["words"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def progress(self) -> tuple[bytes, list[int]]:
        """Returns `config.json` and the saved steps, which any run in this folder soon changes."""
        steps = Checkpoints(self.checkpoints).steps()
        return self._config.read_bytes() if self.holds_run() else b"", steps

    def read_training_photos(self) -> set[str] | None:
        """Returns the keys that `leakage.find_overlap` takes, or None if the list is lost."""
        try:
            return set(json.loads(self._photos.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def write_training_photos(self, keys: Collection[str]) -> None:
        """Stores `leakage.training_keys`, so that an evaluation can notice training photos."""
        write_atomically(self._photos, json.dumps(sorted(keys)) + "\n")

    def remove_partial_files(self) -> None:
        """Removes the temporary files of interrupted writes. A bucket never holds any."""
        if not is_remote(self.path):
            for file in pathlib.Path(self.path).glob(".*.partial"):
                file.unlink()
