"""Loads a trained model from a workdir."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from ml_collections import ConfigDict
from safetensors import SafetensorError

from crec_jax.models.build import CRecFamily
from crec_jax.models.interface import Family
from crec_jax.photos.model import PhotosFamily
from crec_jax.predict.calibration import Calibration
from crec_jax.weights import Weights
from crec_jax.workdir.checkpoints import Checkpoint
from crec_jax.workdir.run import PathLike, Run, Workdir
from input_pipeline.errors import InputError


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """A workdir's best weights, and all that is needed to run them."""

    config: ConfigDict
    family: Family
    weights: Weights
    calibration: Calibration
    step: int
    can_reject: bool = True  # False for a model that was never trained on a false query.
    code: tuple[Mapping[str, str], ...] = ()  # See `Run.code`.
    skips_verifier: bool = False  # True if it has a verifier, and was told not to use it.

    @classmethod
    def load(
        cls, workdir: PathLike | None = None, overrides: Mapping[str, Any] | None = None
    ) -> Self:
        """Loads the best weights of a workdir, or else those of its newest checkpoint.

        Args:
            workdir: A local folder, a gs:// path or a name on the Hugging Face hub. None or
                "shipped" is the shipped model.
            overrides: New values for dotted config keys, such as "dtype".

        Returns:
            The model, ready to answer queries.

        Raises:
            InputError: The folder is no workdir, its download failed, or a file is damaged.
        """
        source = Workdir.named(workdir)
        config = source.read_run().config
        config.update_from_flattened_dict(dict(overrides or {}))
        return cls.read(source, config)

    @classmethod
    def read(
        cls,
        workdir: Workdir,
        config: ConfigDict,
        family: Family | None = None,
        best: Checkpoint | None = None,
        run: Run | None = None,
    ) -> Self:
        """Does the work of `load`, without reading again what the caller already has.

        Args:
            workdir: The run to read.
            config: The run's config, with any overrides applied.
            family: The run's model family, if it has been built.
            best: The run's best checkpoint, if it has been read.
            run: The run's description, if it has been read.

        Returns:
            The model, ready to answer queries.
        """
        family = family or read_family(workdir, config)
        step, weights, metadata = best or workdir.read_best()
        calibration = Calibration(**metadata.get("calibration", {}))
        run = run or workdir.read_run()
        return cls(config, family, weights, calibration, step, run.can_reject(step), run.code)

    def without_verifier(self) -> Self:
        """Returns the same model, but one that asks its verifier only for an operator's sake."""
        calibration = self.calibration.without_verifier()
        skips_verifier = self.skips_verifier or calibration != self.calibration
        return dataclasses.replace(self, calibration=calibration, skips_verifier=skips_verifier)


def read_family(workdir: Workdir, config: ConfigDict) -> Family:
    """Builds a workdir's network and its preprocessing, with the stored vocabulary.

    Args:
        workdir: The run to read.
        config: The run's config, with any overrides applied.

    Returns:
        The model family, without weights.

    Raises:
        InputError: A file is damaged, or the config names other encoders than the run used.
    """
    try:
        family = family_class(config).load(config, workdir.path)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(
            f"A file of the workdir {workdir.path} is missing or damaged: {error}"
        ) from error
    if isinstance(family, PhotosFamily):
        family.check_encoders(workdir.read_run().config)
    return family


def family_class(config: ConfigDict) -> type[Family]:
    """Returns the class that `config.family` names, or raises an InputError for an LVLM."""
    if config.family == "grid":
        return CRecFamily
    if config.family == "photos":
        return PhotosFamily
    raise InputError(
        f"This needs a model that gives boxes, and config.family is {config.family!r}; expected "
        "'grid' or 'photos'. An LVLM's workdir is for `diagnose --model`."
    )
