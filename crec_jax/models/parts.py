"""Builds the parts of the network that a config names by their file: backbones and fusions."""

import importlib
import pkgutil
from typing import Any

from ml_collections import ConfigDict

from input_pipeline.errors import InputError


def build_part(key: str, config: ConfigDict) -> Any:
    """Calls `build(config)` in the file that a key of the config names.

    Only a file in the part's own folder can be named, so a workdir can't import other code.

    Args:
        key: "backbone" or "fusion".
        config: The `model` section of the config.

    Returns:
        The Flax module.

    Raises:
        InputError: There is no such file, or the config's sizes don't suit it.
    """
    package = importlib.import_module(f"crec_jax.models.{key}s")
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    if (name := config[key]) not in names:
        raise InputError(
            f"config.model.{key} is {name!r}; choose from {', '.join(names)}. A run that was "
            f"trained with a {key} of your own needs its file in crec_jax/models/{key}s."
        )
    return importlib.import_module(f"{package.__name__}.{name}").build(config)
