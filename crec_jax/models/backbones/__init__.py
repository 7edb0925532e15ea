"""Backbones. Each file here has a `build(config.model)`, and `config.model.backbone` names one."""

from collections.abc import Mapping
from typing import ClassVar

import flax.linen as nn

from crec_jax.models.convolution import Maps
from crec_jax.weights import Variables


class Backbone(nn.Module):
    """The base class. `__call__(image, train)` maps RGB from 0 to 1 to a map for each stride."""

    # Whether the coarsest map's last four channels are added to the box head's tx, ty, tw and th.
    gives_boxes: ClassVar[bool] = False

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each map in pixels, finest first. Each is twice the one before."""
        raise NotImplementedError

    @property
    def frozen_paths(self) -> tuple[str, ...]:
        """The names of the submodules that are not trained."""
        return ()

    @nn.nowrap
    def pretrained(self) -> Variables:
        """Returns the published weights in the layout of `init`, or none to start at random."""
        return {}

    def from_cache(self, photo: Mapping[str, Maps], train: bool) -> list[Maps]:
        """Returns the maps from a frozen part's cached features, for `model.cache_features`."""
        raise NotImplementedError
