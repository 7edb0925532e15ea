"""Backbones. Each file here has a `build(config.model)`, and `config.model.backbone` names one."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import ClassVar

import flax.linen as nn
from ml_collections import ConfigDict

from crec_jax.models.convolution import Maps
from crec_jax.weights import Variables
from input_pipeline.errors import InputError


class Backbone(nn.Module):
    """`__call__(image, train)` takes RGB from 0 to 1, and gives a map for each of `strides`."""

    # Whether the coarsest map's last four channels are added to the box head's tx, ty, tw and th.
    gives_boxes: ClassVar[bool] = False

    @property
    def strides(self) -> tuple[int, ...]:
        """Each is twice the one before."""
        raise NotImplementedError

    @property
    def frozen_paths(self) -> tuple[str, ...]:
        """The submodules that training leaves alone."""
        return ()

    @nn.nowrap
    def pretrained(self) -> Variables:
        """Published weights, shaped as `init` gives them. With none, it starts at random."""
        return {}

    def from_cache(self, photo: Mapping[str, Maps], train: bool) -> list[Maps]:
        """The same maps under `config.model.cache_features`, from what a frozen part gave."""
        raise NotImplementedError


def build_backbone(config: ConfigDict) -> Backbone:
    """The backbone that `config.model` names. A workdir's config can name no other code."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    if (name := config.backbone) not in names:
        raise InputError(f"config.model.backbone is {name!r}; choose from {', '.join(names)}.")
    return importlib.import_module(f"{__name__}.{name}").build(config)
