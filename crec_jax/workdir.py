"""A workdir: what a run stores, and reading the trained model back."""

import dataclasses
import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from etils import epath
from ml_collections import ConfigDict

from crec_jax.config import stored_config
from crec_jax.evaluation.calibration import Calibration
from crec_jax.family import Family, family_class
from crec_jax.training.checkpoints import Checkpoints
from crec_jax.training.state import Weights, state_from_arrays
from input_pipeline.errors import InputError
from input_pipeline.files import is_remote, write_atomically

FORMAT_VERSION = 1
SHIPPED = pathlib.Path(__file__).parent / "photos" / "shipped"

PathLike = str | os.PathLike[str]


class Run(NamedTuple):
    """The content of `config.json`."""

    config: ConfigDict
    stage_steps: tuple[int, int]
    data_fingerprint: str


class Workdir:
    """A local folder or a gs:// path."""

    def __init__(self, path: PathLike) -> None:
        local = not is_remote(path)
        self.path = epath.Path(pathlib.Path(path).expanduser().absolute() if local else path)
        self.checkpoints = self.path / "checkpoints"
        self.best = self.path / "best"
        self._config = self.path / "config.json"

    def holds_run(self) -> bool:
        """Whether a run has started here."""
        return self._config.exists()

    def read_run(self) -> Run:
        """Reads `config.json`."""
        if not self.holds_run():
            raise InputError(f"{self.path} is not a workdir: it has no config.json.")
        try:
            stored = json.loads(self._config.read_bytes())
            if (version := stored["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade crec_jax."
                )
            first, second = stored["stage_steps"]
            return Run(stored_config(stored["config"]), (first, second), stored["data_fingerprint"])
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(
                f"{self._config} is damaged, or not from crec_jax: {error!r}"
            ) from error

    def write_run(self, run: Run) -> None:
        """Writes `config.json`, which makes this a workdir."""
        stored = {"format_version": FORMAT_VERSION, **run._asdict(), "config": run.config.to_dict()}
        write_atomically(self._config, json.dumps(stored, indent=2) + "\n")

    def read_family(self, config: ConfigDict) -> Family:
        """The model, with its vocabulary."""
        try:
            return family_class(config).load(config, self.path)
        except (OSError, json.JSONDecodeError) as error:
            raise InputError(
                f"A file of the workdir {self.path} is missing or damaged: {error}"
            ) from error


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """A workdir's best weights, and all that is needed to run them."""

    config: ConfigDict
    family: Family
    weights: Weights
    calibration: Calibration
    step: int

    @classmethod
    def load(
        cls, workdir: PathLike | None = None, overrides: Mapping[str, Any] | None = None
    ) -> Self:
        """Loads `best/`, or else the newest checkpoint. No workdir, or "shipped", is the package's.

        `overrides` maps dotted config keys, such as "dtype", to new values.
        """
        source = Workdir(SHIPPED if workdir is None or workdir == "shipped" else workdir)
        config = source.read_run().config
        config.update_from_flattened_dict(dict(overrides or {}))
        family = source.read_family(config)
        if best := Checkpoints(source.best).newest():
            return cls(
                config, family, best.arrays, Calibration(**best.notes["calibration"]), best.step
            )
        if last := Checkpoints(source.checkpoints).newest():
            return cls(
                config,
                family,
                state_from_arrays(last.arrays).averaged_weights(),
                Calibration(),
                last.step,
            )
        raise InputError(f"{source.path} has no checkpoint that can be read. Train it first.")
